"""Running an op on given values, as a user would."""

from types import SimpleNamespace

import numpy as np


def nan_like(ctx, shape, dtype):
    tensor = ctx.empty(shape, dtype)
    tensor.fill(np.nan if tensor.dtype.is_floating else -1)
    return tensor


def run(op, *inputs, output_grad=None, build=None, **parameters):
    """Bind, build, forward, and with an `output_grad` backward. Results are float64 arrays.

    Gives `.output`, `.input_grads` (None for integers) and `.gradients` by parameter name.
    """
    ctx, shape = op.context, np.shape(inputs[0])
    specs = op.input_specs(shape)
    tensors = [ctx.tensor(x, spec.dtype) for x, spec in zip(inputs, specs, strict=True)]
    gradients = {name: ctx.zeros(np.shape(value)) for name, value in parameters.items()}
    op.set_parameters(**{name: ctx.tensor(v, op.data_type) for name, v in parameters.items()})
    op.set_gradients(**gradients)
    op.build(build or shape)
    output = nan_like(ctx, op.output_shape(shape), op.output_type)
    op.forward(*tensors, output)
    result = SimpleNamespace(output=wide(output))
    if output_grad is not None:
        grads = [nan_like(ctx, t.shape, t.dtype) if t.dtype.is_floating else None for t in tensors]
        op.backward(*tensors, ctx.tensor(output_grad, op.output_type), *grads)
        result.input_grads = [grad and wide(grad) for grad in grads]
        result.gradients = {name: wide(grad) for name, grad in gradients.items()}
    return result


def wide(tensor):
    return tensor.numpy().astype(np.float64)


def assert_matches_torch(op, input_shape, formula, seed=0):
    """`formula(*inputs, **parameters)`, in PyTorch's float64, is the oracle for both passes."""
    import torch

    from mila_py.testing.tolerance import assert_close
    from mila_py.testing.trial import Trial

    trial = Trial(op, input_shape, seed=seed)
    trial.forward()
    trial.backward()
    given = {
        name: torch.tensor(trial.host(tensor), requires_grad=True)
        if tensor.dtype.is_floating
        else torch.tensor(trial.host(tensor)).long()
        for name, tensor in (trial.inputs | trial.parameters).items()
    }
    output = formula(*map(given.get, trial.inputs), **{n: given[n] for n in trial.parameters})
    output.backward(torch.tensor(trial.host(trial.output_grad)))
    rounded_to = op.data_type if op.rounds_intermediates else None
    assert_close(trial.output.numpy(), output.detach().numpy(), "output", rounded_to=rounded_to)
    for name, grad in (trial.input_grads | trial.gradients).items():
        assert_close(grad.numpy(), given[name].grad.numpy(), f"d{name}", rounded_to=rounded_to)
