"""Run as two ranks on the simulator's two GPUs. Each writes down what it saw."""

import pickle
import sys
from pathlib import Path

import mila_py as mila
from mila_py import distributed, nn
from mila_py.distributed import buckets
from tests.distributed.launching import error_of
from tests.distributed.training import arrays, assorted
from tools import gpusim

sim = gpusim.install()

import cupy  # noqa: E402

from tests.distributed import nccl_stand_in as nccl  # noqa: E402

sys.modules["cupy.cuda.nccl"] = cupy.cuda.nccl = nccl
buckets.CAPACITY[mila.DeviceType.CUDA] = 2048
group = distributed.init()
rank = group.rank
ctx = group.create_context()
seen = {"devices": (str(ctx.device), str(mila.create_context("cuda").device))}


def refusal(device):
    return error_of(group.broadcast, [nn.Parameter(mila.create_context(device).zeros(4))])


nccl.available = rank == 0
errors = seen["errors"] = {"missing": refusal("cuda")}
nccl.available = True
errors["shared"] = refusal("cuda:0")
errors["mixed"] = refusal("cpu" if rank else "cuda")

named = assorted(ctx, rank)
group.broadcast(named)
seen["values"] = arrays(named, "value")
group.average_gradients(named, weight=rank + 1)
seen["gradients"] = arrays(named, "grad")
seen["set-up"] = [call[:2] for call in nccl.calls if call[0] in ("get_unique_id", "__init__")]
nccl.calls.clear()
with sim.measure() as measured:
    group.average_gradients(named)
seen["step"] = {"allocations": measured.allocations, "launches": len(measured.launches)}
seen["calls"], seen["stream"] = nccl.calls, ctx.stream.ptr
errors["moved"] = refusal(f"cuda:{1 - rank}")
Path(sys.argv[1], str(rank)).write_bytes(pickle.dumps(seen))
