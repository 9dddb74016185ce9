"""The ranks of an MPI job: they agree on each call before making it, and end together.

MPI hangs or mixes up data when ranks make different calls. So each call opens with the same small
exchange, in which every rank says what it is about to do. A rank whose script has ended says so
in the same way.
"""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CALLS = ("exit", "barrier", "sum", "broadcast", "average_gradients")
# A rank that has waited this long sleeps between polls, and so leaves its core to the late one.
_EAGER_SECONDS, _NAP_SECONDS = 2e-4, 5e-5
# Time for the launcher to pass a traceback on, before it is told to end the job.
_DRAIN_SECONDS = 0.2
_yield_core = getattr(os, "sched_yield", lambda: None)


class World:
    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        self.rank: int = mpi.COMM_WORLD.Get_rank()
        self.size: int = mpi.COMM_WORLD.Get_size()
        self._pid = os.getpid()
        self._interrupted = False
        self._report, sys.excepthook = sys.excepthook, self._fail
        # A copy, so that the script's own messages on COMM_WORLD cannot meet ours.
        self.comm = mpi.COMM_WORLD.Dup()
        self.machine = self.comm.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self._ours, self._everyones = np.zeros(3), np.zeros((self.size, 3))
        atexit.register(self._leave)

    @contextlib.contextmanager
    def call(
        self, name: str, subject: int = 0, weight: float = 0
    ) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """Wait until every rank is in the call `name`. Gives each one's subject and weight."""
        try:
            calls, subjects, weights = self._meet(name, subject, weight)
            for rank, other in enumerate(_CALLS[int(call)] for call in calls):
                if other != name:
                    did = "has ended" if other == "exit" else f"called {other}()"
                    raise RuntimeError(
                        f"{name}: rank {self.rank} called {name}(), but rank {rank} {did}; "
                        "all ranks must make the same calls in the same order"
                    )
            yield subjects, weights
        except (KeyboardInterrupt, SystemExit):
            self._interrupted = True  # The others may be waiting anywhere within the call.
            raise

    def _meet(self, name: str, subject: int = 0, weight: float = 0) -> NDArray[np.float64]:
        self._ours[:] = _CALLS.index(name), subject, weight
        # Polled, because a blocking call spins and holds off Python's signal handlers.
        request = self.comm.Iallgather(self._ours, self._everyones)
        start = time.perf_counter()
        while not request.Test():
            waited = time.perf_counter() - start
            if waited < _EAGER_SECONDS:
                _yield_core()
            else:
                time.sleep(min(max(_NAP_SECONDS, waited / 100), 0.01))
        return self._everyones.T

    def _is_running(self) -> bool:
        """False in a forked child, which inherits the hooks but is no rank."""
        return os.getpid() == self._pid and not self.mpi.Is_finalized()

    def _fail(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            error.add_note(f"Raised on rank {self.rank} of {self.size}.")
            self._report(kind, error, trace)
        finally:
            if self._is_running():
                self._abort()

    def _abort(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        try:
            time.sleep(_DRAIN_SECONDS)
        finally:
            self.mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """`sys.exit` passes no hook, so it is the ranks that still make calls that raise."""
        if not self._is_running():
            return
        if self._interrupted:
            self._abort()
        try:
            while (self._meet("exit")[0] != _CALLS.index("exit")).any():
                pass
        except KeyboardInterrupt:
            self._abort()
