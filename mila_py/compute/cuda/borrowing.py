"""Using a CuPy array on a stream other than the one that it came from.

CuPy's pool gives a freed block straight back to the stream that allocated it, and knows nothing
of work that another stream still has queued on it.
"""

import weakref
from typing import Any


class _Loan:
    """Lives as long as any view of the borrowed array."""


def borrow(array: Any, lender: Any, borrower: Any) -> Any:
    """A view of `array` whose memory returns to `lender` only after `borrower`'s work on it."""
    import cupy

    if not (array.size and array.flags.c_contiguous):
        return array
    loan, device = _Loan(), array.device
    weakref.finalize(loan, _give_back, array, lender, borrower).atexit = False
    memory = cupy.cuda.UnownedMemory(array.data.ptr, array.nbytes, loan, device.id)
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0))


def _give_back(array: Any, lender: Any, borrower: Any) -> None:
    with array.device:
        lender.wait_event(borrower.record())
