"""The check that every op must pass."""

from mila_py.compute import BuildContext, Operation
from mila_py.tensor.shape import ShapeLike
from mila_py.testing.trial import Trial


def check_op(
    op: Operation, input_shape: ShapeLike | BuildContext, *, seed: int = 0, offset: int = 0
) -> None:
    """Raise AssertionError unless `op` agrees with its reference, forward and backward.

    It must also overwrite its outputs, add to its parameters' gradients, leave its inputs and the
    memory around its outputs alone, and give the same bits when captured and replayed. `offset`
    starts every tensor that many elements past an aligned address. The check runs on a twin with
    tensors of its own, so nothing that `op` borrows changes.
    """
    if not isinstance(op, Operation):
        raise TypeError(f"check_op: op must be an Operation, got {type(op).__name__}")
    Trial(op, input_shape, seed=seed, offset=offset).verify(capture=True)
