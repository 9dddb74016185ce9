"""The faults that the simulator reports."""


class SimulatorError(Exception):
    """Code did something that a GPU refuses or leaves undefined, or that is not simulated."""


class UnsupportedError(SimulatorError):
    """An instruction, modifier or call that the simulator does not know."""


class OutOfBoundsError(SimulatorError):
    """An access outside every live allocation or variable."""


class MisalignedError(SimulatorError):
    """An address that is not a multiple of the access's width."""


class UnwrittenReadError(SimulatorError):
    """A read of memory that nothing has written."""


class RaceError(SimulatorError):
    """Two accesses to the same bytes, at least one a write, that nothing orders."""


class DivergenceError(SimulatorError):
    """A barrier or warp-wide instruction that some of its threads do not reach."""


class WrongDeviceError(SimulatorError):
    """Memory, a stream or a handle that belongs to the other device."""


class LaunchError(SimulatorError):
    """A grid, block or shared-memory size beyond a GPU's limits."""


class ArgumentError(SimulatorError):
    """Arguments that do not match the kernel's parameters in number, size or kind."""


class TrapError(SimulatorError):
    """A kernel that trapped, failed an assertion or does not finish."""
