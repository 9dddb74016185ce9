"""Counts of what a stretch of code asked of the devices."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LaunchRecord:
    """One kernel run. Bytes are those that its threads requested from global memory."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic
    loaded_by_allocation: dict[int, int]  # keyed by base address
    stored_by_allocation: dict[int, int]
    in_graph: bool = False

    @property
    def bytes_loaded(self) -> int:
        return sum(self.loaded_by_allocation.values())

    @property
    def bytes_stored(self) -> int:
        return sum(self.stored_by_allocation.values())


@dataclass(eq=False)
class Measurement:
    """Captured work counts each time its graph is launched, and not when it is captured."""

    launches: list[LaunchRecord] = field(default_factory=list)
    graph_launches: int = 0
    cublas_calls: int = 0  # matrix products
    allocations: int = 0  # calls of cudaMalloc
