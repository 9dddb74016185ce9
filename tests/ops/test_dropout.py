import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mila_py as mila
from mila_py import BuildContext, RuntimeMode, TrainingMode
from mila_py.ops.dropout import DropoutConfig, DropoutOp, reference
from mila_py.testing import check_op
from tests.ops.driving import assert_matches_torch, nan_like, run, wide

SIZE = 200


def make(ctx, probability=0.5, seed=1, dtype="fp32", build=SIZE):
    op = DropoutOp(ctx, DropoutConfig(probability, seed=seed), dtype)
    op.build(build)
    return op


def next_mask(op, size=SIZE, **state):
    x = op.context.ones(size, op.data_type)
    op.forward(x, x, **state)
    return wide(x) != 0


def counter(op):
    return op.persistent_state()["counter"].numpy().tolist()


def test_the_generator_gives_the_published_answers():
    ones, digits_of_pi = 2**64 - 1, (0x85A308D3243F6A88, 0x0370734413198A2E, 0x299F31D0A4093822)
    for (group, forward, seed), expected in (
        ((0, 0, 0), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ((ones, ones, ones), [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (digits_of_pi, [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]),
    ):
        assert reference.philox(np.array([group], np.uint64), forward, seed).tolist() == [expected]


@settings(max_examples=15)
@given(
    size=st.integers(1, 600),
    probability=st.floats(0, 1),
    seed=st.integers(0, 2**64 - 1),
    offset=st.integers(0, 4),
)
def test_any_size_probability_and_seed(ctx, size, probability, seed, offset):
    check_op(make(ctx, probability, seed), size, offset=offset)


def test_matches_torch_under_the_same_mask(ctx, dtype):
    mask = torch.tensor(next_mask(make(ctx, 0.3, 5, dtype)))
    assert_matches_torch(make(ctx, 0.3, 5, dtype), SIZE, lambda x: x * mask / 0.7)


def test_the_mask_is_the_same_for_any_device_dtype_and_schedule(cuda):
    cpu, size = mila.CpuExecutionContext(threads=3), 1003
    masks = [
        next_mask(make(ctx, dtype=dtype, build=BuildContext(size, schedule=schedule)), size)
        for ctx, dtype, schedule in (
            (cpu, "fp32", {"chunks": 1}),
            (cpu, "bf16", {"chunks": 3}),
            (cuda, "fp16", {}),
            (cuda, "fp32", {"vector_bytes": 0, "block_size": 128}),
        )
    ]
    assert all((mask == masks[0]).all() for mask in masks)


def test_masks_are_fair_and_independent(cpu):
    size = 1 << 18
    first, other = (make(cpu, 0.2, None, build=size) for _ in range(2))
    masks = [next_mask(op, size) for op in (first, first, other)]
    masks += [np.roll(masks[0], shift) for shift in (1, 4, 128)]
    assert np.abs(np.mean(masks, 1) - 0.8).max() < 4 * 0.4 / size**0.5
    assert np.abs(np.corrcoef(masks) - np.eye(6)).max() < 4 / size**0.5


def test_without_a_seed_runs_repeat_and_contexts_may_differ():
    a, b, c = (next_mask(make(mila.CpuExecutionContext(seed=n), seed=None)) for n in (3, 3, 4))
    assert (a == b).all() and (a != c).any()


def test_each_replay_draws_a_new_mask_and_backward_follows_it(ctx):
    op, eager = make(ctx), make(ctx)
    x, y, dx = ctx.ones(SIZE), ctx.empty(SIZE), ctx.empty(SIZE)
    graph = ctx.capture(lambda: (op.forward(x, y), op.backward(x, x, dx)))
    assert counter(op) == [0, 0]
    for _ in range(3):
        graph.replay()
        assert (wide(y) == 2 * next_mask(eager)).all() and (wide(dx) == wide(y)).all()
    assert counter(op) == [3, 0]


def test_each_state_remembers_its_own_forward(ctx):
    op, x = make(ctx), ctx.ones(SIZE)
    outputs = {op.new_state(): ctx.empty(SIZE) for _ in range(2)}
    for state, y in outputs.items():
        op.forward(x, y, state=state)
    for state, y in outputs.items():
        grad = ctx.ones(SIZE)
        op.backward(x, grad, grad, state=state)
        assert (wide(grad) == wide(y)).all()
    assert np.any(np.diff([wide(y) for y in outputs.values()], axis=0))


def test_a_resume_is_exact_even_on_the_other_device(cpu, cuda):
    first, resumed = make(cpu, seed=None), make(cuda, seed=99)
    next_mask(first)
    for name, tensor in resumed.persistent_state().items():
        tensor.copy_from(first.persistent_state()[name].numpy())
    resumed.build(2 * SIZE)
    assert (next_mask(first) == next_mask(resumed)).all()


def test_the_counter_has_64_bits(ctx):
    op = make(ctx)
    op.persistent_state()["counter"].copy_from([-1, 6])
    for forward in (7 * 2**32 - 1, 7 * 2**32):
        assert (2 * next_mask(op) == reference.drop(np.ones(SIZE), 0.5, forward, 1)).all()
    assert counter(op) == [1, 7]


def test_eval_mode_and_inference_are_the_identity_and_draw_nothing(ctx):
    evaluating, inferring = make(ctx), make(ctx, build=BuildContext(SIZE, RuntimeMode.INFERENCE))
    evaluating.set_training_mode(TrainingMode.EVAL)
    x = ctx.tensor(np.arange(1.0, SIZE + 1))
    for op in (evaluating, inferring):
        y = nan_like(ctx, SIZE, "fp32")
        op.forward(x, y)
        assert (wide(y) == wide(x)).all() and next_mask(op).all() and counter(op) == [0, 0]


@pytest.mark.parametrize("probability", [0, 1])
def test_the_extreme_probabilities(ctx, probability):
    x = np.array([1, -2, np.nan, 4] * 10)
    result = run(make(ctx, probability), x, output_grad=x)
    for got in (result.output, *result.input_grads):
        np.testing.assert_array_equal(got, x * (1 - probability))


def test_a_check_disturbs_neither_the_counter_nor_the_context_s_seeds(ctx):
    op = make(ctx, seed=None)
    next_mask(op)
    twin = op._twin()
    twin.build(SIZE)
    next_mask(twin)
    check_op(op, SIZE)
    assert counter(op) == [1, 0] and ctx.next_seed() == 1


def test_bad_configs_are_refused():
    for probability, seed, error, message in (
        (1.5, None, ValueError, r"probability must be within \[0, 1\]"),
        (np.nan, None, ValueError, "probability must be finite"),
        (0.1, -1, ValueError, "seed must be at least 0"),
        (0.1, 2**64, ValueError, "seed must be below"),
        (0.1, 1.0, TypeError, "seed must be an int"),
    ):
        with pytest.raises(error, match=message):
            DropoutConfig(probability, seed=seed)
