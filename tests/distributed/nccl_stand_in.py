"""`cupy.cuda.nccl` for the simulator, with MPI underneath.

Every call is held to the signature that the installed CuPy declares. Its module cannot be imported
without NCCL, so the signatures are read from the docstrings in its binary.
"""

import functools
import importlib.util
import re
from pathlib import Path

import cupy
import numpy as np
from mpi4py import MPI

available = True
NCCL_SUM, NCCL_UINT8, NCCL_FLOAT32 = 0, 1, 7  # As in nccl.h.
calls = []

_BINARY = Path(importlib.util.find_spec("cupy_backends.cuda.libs.nccl").origin).read_bytes()
_DTYPES = {NCCL_UINT8: np.uint8, NCCL_FLOAT32: np.float32}
_RANGES = {"int": (-(2**31), 2**31), "size_t": (0, 2**64), "intptr_t": (-(2**63), 2**63)}


def _declared(function):
    name = function.__qualname__.removesuffix(".__init__")
    text = re.search(rb"\0" + re.escape(name.encode()) + rb"\(([^)]*)\)", _BINARY)[1].decode()
    required = [p.split() for p in text.split(", ") if p not in ("", "self") and "=" not in p]
    code = function.__code__
    ours = [name for name in code.co_varnames[: code.co_argcount] if name != "self"]
    assert ours == [name for _, name in required], f"CuPy declares {name}({text})"

    @functools.wraps(function)
    def checked(*arguments):
        given = arguments[code.co_argcount - len(ours) :]
        for (kind, parameter), value in zip(required, given, strict=True):
            if kind == "bytes":
                assert type(value) is bytes, parameter
            else:
                assert type(value) is int and value in range(*_RANGES[kind]), parameter
        calls.append((function.__name__, cupy.cuda.runtime.getDevice(), *given))
        return function(*arguments)

    return checked


@_declared
def get_unique_id():
    return np.random.default_rng().bytes(128)


class NcclCommunicator:
    @_declared
    def __init__(self, ndev, commId, rank):
        self._comm = MPI.COMM_WORLD.Dup()
        assert (ndev, rank) == (self._comm.size, self._comm.rank)
        assert self._comm.allgather(commId) == [commId] * ndev
        self._device = cupy.cuda.runtime.getDevice()

    @_declared
    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == NCCL_SUM
        collective = functools.partial(self._comm.Allreduce, MPI.IN_PLACE)
        self._through_host(collective, sendbuf, recvbuf, count, datatype, stream)

    @_declared
    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        collective = functools.partial(self._comm.Bcast, root=root)
        self._through_host(collective, sendbuff, recvbuff, count, datatype, stream)

    def _through_host(self, collective, source, target, count, datatype, stream):
        """On `stream` alone, so the simulator reports a race if that is the wrong one."""
        runtime, host = cupy.cuda.runtime, np.empty(count, _DTYPES[datatype])
        assert runtime.pointerGetAttributes(source).device == self._device
        at, size = host.ctypes.data, host.nbytes
        runtime.memcpyAsync(at, source, size, runtime.memcpyDeviceToHost, stream)
        runtime.streamSynchronize(stream)
        collective(host)
        runtime.memcpyAsync(target, at, size, runtime.memcpyHostToDevice, stream)
