import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import mila_py as mila
from mila_py.ops.token_embedding import TokenEmbeddingConfig, TokenEmbeddingOp
from mila_py.testing import check_op
from mila_py.testing.tolerance import assert_close
from mila_py.testing.trial import Trial
from tests.ops.driving import assert_matches_torch, nan_like, run, wide


def make(ctx, vocab_size, width, dtype="fp32", scale=1.0):
    config = TokenEmbeddingConfig(vocab_size, width, embedding_scale=scale)
    return TokenEmbeddingOp(ctx, config, dtype)


def gradient_of(op, ids, dy, gradient_type="fp32", build=None):
    ctx, shape = op.context, (op.config.vocab_size, op.config.embedding_dim)
    gradient = ctx.zeros(shape, gradient_type)
    op.set_parameters(ctx.empty(shape, op.data_type))
    op.set_gradients(gradient)
    op.build(build or np.shape(ids))
    op.backward(ctx.tensor(ids), ctx.tensor(dy, op.data_type), None)
    return gradient.numpy()


@settings(max_examples=12)
@given(
    vocab_size=st.sampled_from([1, 2, 511, 512, 513]) | st.integers(1, 3000),
    width=st.integers(1, 40),
    shape=st.lists(st.integers(1, 12), max_size=3),
    offset=st.integers(0, 1),
)
def test_any_shape_and_alignment(ctx, vocab_size, width, shape, offset):
    check_op(make(ctx, vocab_size, width, scale=-1.5), tuple(shape), offset=offset)


def test_matches_torch(ctx, dtype):
    config = TokenEmbeddingConfig(90, 24, embedding_scale=3.0, padding_id=0)  # The commonest id.
    op = TokenEmbeddingOp(ctx, config, dtype)
    assert_matches_torch(op, (3, 30), lambda ids, weight: 3 * functional.embedding(ids, weight, 0))


def test_runs_that_end_at_and_around_the_ends_of_pieces(ctx):
    counts = [64, 64, 63, 1, 65, 127, 1, 192, 3]
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    dy = rng.integers(-9, 10, (len(ids), 4)).astype(np.float32)
    expected = [dy[ids == row].sum(0) for row in range(len(counts))]
    np.testing.assert_array_equal(gradient_of(make(ctx, len(counts), 4), ids, dy), expected)


def test_a_sort_of_three_digits_with_several_steps_a_tile(ctx, monkeypatch):
    monkeypatch.setattr("mila_py.ops.token_embedding.cuda._MOST_TILES", 2)
    rng, size = np.random.default_rng(1), 2**18 + 5
    # Ids that differ in one digit only.
    ids = rng.choice([0, 1, 4, 512, 513, 2**18, 2**18 + 1, 2**18 + 4], 1100)
    dy = rng.integers(1, 10, (len(ids), 1)).astype(np.float32)
    expected = np.bincount(ids, dy[:, 0], size)
    np.testing.assert_array_equal(gradient_of(make(ctx, size, 1), ids, dy)[:, 0], expected)


def test_equal_ids_give_the_same_bits_on_every_run_and_device(cpu, cuda):
    ids, dy = np.full(4096, 3), np.random.default_rng(2).normal(size=(4096, 4)).astype(np.float32)
    first = gradient_of(make(cpu, 5, 4), ids, dy)
    assert_close(first, np.outer(np.arange(5) == 3, dy.sum(0, np.float64)))
    split = mila.BuildContext(ids.shape, schedule={"chunks": 3})
    for ctx, build in ((cpu, None), (mila.CpuExecutionContext(threads=3), split), (cuda, None)):
        assert gradient_of(make(ctx, 5, 4), ids, dy, build=build).tobytes() == first.tobytes()


def test_a_16_bit_gradient_is_rounded_once(ctx):
    got = gradient_of(make(ctx, 2, 8, "bf16"), np.ones(1024, int), np.ones((1024, 8)), "bf16")
    assert got.astype(float).tolist() == [[0] * 8, [1024] * 8]


def test_backward_moves_bytes_by_the_tokens_and_not_the_vocabulary(sim, cuda):
    def bytes_moved(vocab_size, tokens):
        trial = Trial(make(cuda, vocab_size, 16), tokens)
        with sim.measure() as measured:
            trial.backward()
        return sum(launch.bytes_loaded + launch.bytes_stored for launch in measured.launches)

    base = bytes_moved(600, 100)
    assert bytes_moved(20_000, 100) < 1.2 * base and bytes_moved(600, 1000) < 12 * base


def test_any_shape_with_no_more_tokens(ctx):
    op, weight = make(ctx, 7, 3), np.arange(21.0).reshape(7, 3)
    ids = np.arange(10).reshape(1, 10, 1) % 7
    assert (run(op, ids, build=(5, 2), weight=weight).output == weight[ids]).all()
    with pytest.raises(ValueError, match="at most the 9 tokens"):
        run(op, ids, build=(3, 3), weight=weight)


@pytest.mark.parametrize("bad", [-1, 4, 2**31 - 1, -(2**31)])
def test_an_id_out_of_range_is_reported_and_not_followed(ctx, bad):
    op, gradient, y = make(ctx, 4, 8), ctx.zeros((4, 8)), nan_like(ctx, (3, 8), "fp32")
    op.set_parameters(ctx.ones((4, 8)))
    op.set_gradients(gradient)
    op.build(3)
    ids, dy = ctx.tensor([3, bad, 0]), ctx.ones((3, 8))
    for call in (lambda: op.forward(ids, y), lambda: op.backward(ids, dy, None)):
        with pytest.raises(IndexError, match=r"TokenEmbeddingOp: a token id is outside \[0, 4\)"):
            call()
            ctx.synchronize()
    assert wide(y)[:, 0].tolist() == [1, 0, 1] and wide(gradient)[:, 0].tolist() == [1, 0, 0, 1]


def test_a_captured_step_follows_the_ids(ctx):
    op, gradient = make(ctx, 3, 4), ctx.zeros((3, 4))
    ids, dy = ctx.zeros(4, "int32"), ctx.ones((4, 4))
    op.set_parameters(ctx.ones((3, 4)))
    op.set_gradients(gradient)
    op.build(4)
    graph = ctx.capture(lambda: op.backward(ids, dy, None))
    ids.copy_from([2, 1, 2, 2])
    graph.replay()
    assert wide(gradient)[:, 0].tolist() == [0, 1, 3]


def test_bad_configs_and_calls_are_refused(cpu):
    for arguments, message in (((0, 4), "at least 1"), ((2**31, 4), "must fit INT32")):
        with pytest.raises(ValueError, match=f"vocab_size.*{message}"):
            TokenEmbeddingConfig(*arguments)
    trial = Trial(make(cpu, 4, 4), 2)
    with pytest.raises(TypeError, match="input_grad must be None"):
        trial.op.backward(trial.inputs["input"], trial.output_grad, cpu.zeros(2))
    with pytest.raises(ValueError, match="must have fewer than 2"):
        trial.op.build((2**16, 2**15))
