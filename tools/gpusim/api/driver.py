"""Stands in for `cupy_backends.cuda.api.driver`, whose names and signatures these methods have."""

import ctypes
from pathlib import Path

from .. import devices
from ..errors import LaunchError, UnsupportedError, WrongDeviceError
from ..kernels import Kernel, LoadedModule
from ..measurement import LaunchRecord
from ..streams import Work
from .machine import Machine

# CUfunction_attribute
_MAX_THREADS, _SHARED, _CONST, _LOCAL, _, _PTX_VERSION, _BINARY_VERSION = range(7)
_CACHE_MODE, _MAX_DYNAMIC_SHARED, _CARVEOUT = range(7, 10)
_NOT_FOUND = 500  # CUresult


class Driver:
    DESTRUCTORS = frozenset({"moduleUnload"})

    def __init__(self, machine: Machine, driver_error: type[Exception]) -> None:
        self._machine, self._driver_error = machine, driver_error

    def ctxGetCurrent(self) -> int:
        return self._machine.thread.device + 1

    def ctxSetCurrent(self, ctx: int) -> None:
        self._machine.thread.device = ctx - 1

    def ctxGetDevice(self) -> int:
        return self._machine.thread.device

    def streamGetCtx(self, stream: int) -> int:
        return self._machine.stream(stream).device + 1

    def moduleLoad(self, filename: str) -> int:
        return self.moduleLoadData(Path(filename).read_bytes())

    def moduleLoadData(self, image: bytes) -> int:
        machine = self._machine
        text = image.decode("latin-1")
        return machine.register(LoadedModule(text, machine.thread.device, machine.memory))

    def moduleUnload(self, module: int) -> None:
        self._machine.forget(module)

    def moduleGetFunction(self, module: int, funcname: str) -> int:
        loaded = self._machine.lookup(module, LoadedModule)
        if funcname not in loaded.syntax.functions:
            raise self._driver_error(_NOT_FOUND)
        if funcname not in loaded.kernels:
            loaded.kernels[funcname] = Kernel(loaded, funcname)
        return self._machine.register(loaded.kernels[funcname])

    def moduleGetGlobal(self, module: int, varname: str) -> int:
        loaded = self._machine.lookup(module, LoadedModule)
        if varname not in loaded.syntax.variables:
            raise self._driver_error(_NOT_FOUND)
        return loaded.global_variable(varname).base

    def funcGetAttribute(self, attribute: int, f: int) -> int:
        kernel = self._machine.lookup(f, Kernel)
        known = {
            _MAX_THREADS: kernel.max_threads,
            _SHARED: kernel.static_bytes("shared"),
            _CONST: kernel.static_bytes("const"),
            _LOCAL: kernel.static_bytes("local"),
            _PTX_VERSION: 80,
            _BINARY_VERSION: 80,
            _CACHE_MODE: 0,
            _MAX_DYNAMIC_SHARED: kernel.dynamic_shared_limit,
        }
        return known.get(attribute, -1)  # CuPy's "unknown"; only ptxas allocates registers

    def funcSetAttribute(self, f: int, attribute: int, value: int) -> None:
        kernel = self._machine.lookup(f, Kernel)
        if attribute == _MAX_DYNAMIC_SHARED:
            limit = devices.SHARED_BYTES_OPT_IN - kernel.static_bytes("shared")
            if not 0 <= value <= limit:
                raise LaunchError(
                    f"kernel {kernel.name}: max_dynamic_shared_size_bytes is {value},"
                    f" and the device allows it {limit}"
                )
            kernel.dynamic_shared_opt_in = value
        elif attribute != _CARVEOUT:
            raise UnsupportedError(f"function attribute {attribute} is not simulated")

    def occupancyMaxActiveBlocksPerMultiprocessor(
        self, func: int, blockSize: int, dynamicSMemSize: int
    ) -> int:
        shared = self._machine.lookup(func, Kernel).static_bytes("shared") + dynamicSMemSize
        return min(
            devices.BLOCKS_PER_MULTIPROCESSOR,
            devices.THREADS_PER_MULTIPROCESSOR // blockSize,
            devices.SHARED_BYTES_PER_MULTIPROCESSOR // (shared + 1024),
        )

    def launchKernel(self, f: int, *configuration: int) -> None:
        grid_x, grid_y, grid_z, x, y, z, shared, stream_handle, parameters, _ = configuration
        grid, block = (grid_x, grid_y, grid_z), (x, y, z)
        machine = self._machine
        kernel, stream = machine.lookup(f, Kernel), machine.stream(stream_handle)
        name = kernel.name
        if not kernel.module.device == stream.device == machine.thread.device:
            raise WrongDeviceError(
                f"kernel {name} of device {kernel.module.device} is launched on a stream of device"
                f" {stream.device} while device {machine.thread.device} is current"
            )
        kernel.check_limits(grid, block, shared)
        pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(parameters)
        arguments = {
            parameter.name: ctypes.string_at(pointer, parameter.size or 0)
            for parameter, pointer in zip(kernel.parameters, pointers, strict=True)
        }

        def run() -> LaunchRecord:
            record = kernel.run(name, grid, block, shared, arguments)
            machine.simulator.executed.add(name)
            return record

        machine.scheduler.submit(stream, Work(f"kernel {name}", run))
