"""Sharing a machine's cores among its ranks."""

import os
from collections import Counter
from collections.abc import Sequence, Set
from fractions import Fraction


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_of_cores(allowed: Sequence[Set[int]], local_rank: int) -> int:
    """A rank's threads, given the cores that each rank of its machine may run on.

    Each core is split evenly among the ranks that may use it. So ranks that the launcher bound to
    cores of their own keep them all, and unbound ones divide the machine.
    """
    users = Counter(core for cores in allowed for core in cores)
    return max(1, int(sum(Fraction(1, users[core]) for core in allowed[local_rank])))
