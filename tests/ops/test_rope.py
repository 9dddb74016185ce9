import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mila_py.compute import BuildContext, Workspace
from mila_py.ops.rope import LinearRopeScaling, Llama3RopeScaling, RopeConfig, RopeOp
from mila_py.testing import check_op
from mila_py.testing.tolerance import assert_close
from mila_py.testing.trial import Trial
from tests.ops.driving import assert_matches_torch, run, wide


def make(ctx, config, positions=None, dtype="fp32"):
    op = RopeOp(ctx, config, dtype)
    op.set_positions(positions and ctx.tensor(positions))
    return op


@st.composite
def configs(draw):
    pairs = draw(st.sampled_from([4, 8, 32]) | st.integers(1, 40))
    return RopeConfig(
        draw(st.integers(1, 4)),
        2 * pairs + draw(st.sampled_from([0, 1, 8])),
        num_kv_heads=draw(st.integers(1, 2)),
        rotary_dim=2 * pairs,
        interleaved=draw(st.booleans()),
    )


def width_of(config):
    return (config.num_heads + 2 * (config.num_kv_heads or config.num_heads)) * config.head_dim


@settings(max_examples=15)
@given(
    config=configs(),
    positions=st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=3),
    tokens=st.integers(1, 5),
    offset=st.integers(0, 1),
)
def test_any_heads_positions_and_alignment(ctx, config, positions, tokens, offset):
    shape = len(positions), tokens, width_of(config)
    check_op(make(ctx, config, positions), shape, offset=offset)


@pytest.mark.parametrize(
    ("interleaved", "expected"),
    [(False, [-1.9841, 1.9599, 2.4624, 4.0198]), (True, [-1.1426, 1.9221, 2.9599, 4.0298])],
)
def test_the_two_layouts(ctx, interleaved, expected):
    op = make(ctx, RopeConfig(1, 4, interleaved=interleaved), [1])
    output = run(op, [[[1.0, 2, 3, 4] * 3]]).output
    np.testing.assert_allclose(output[0, 0], [*expected, *expected, 1, 2, 3, 4], atol=1e-4)


def test_matches_torch(ctx, dtype):
    scaling, positions = LinearRopeScaling(3), [5, 70_000]
    config = RopeConfig(
        4, 24, num_kv_heads=2, base=777.0, rotary_dim=16, interleaved=True, scaling=scaling
    )

    def formula(x):
        at = (torch.tensor(positions)[:, None] + torch.arange(3)).double()
        angles = at[..., None, None] / 3 * 777.0 ** -(torch.arange(8).double() / 8)
        qk, v = x.unflatten(2, (8, 24)).split([6, 2], 2)
        pairs = torch.view_as_complex(qk[..., :16].unflatten(3, (8, 2)).contiguous())
        turned = torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(3)
        return torch.cat([torch.cat([turned, qk[..., 16:]], 3), v], 2).flatten(2)

    assert_matches_torch(make(ctx, config, positions, dtype), (2, 3, 192), formula)


@pytest.mark.parametrize(
    ("kind", "scaling"),
    [
        ("default", None),
        ("linear", LinearRopeScaling(4.0)),
        ("llama3", Llama3RopeScaling(32.0, 2.0, 6.0, 512)),
    ],
)
def test_matches_transformers(ctx, kind, scaling):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    parameters = {"rope_type": kind, "rope_theta": 5e5, **(vars(scaling) if scaling else {})}
    rotary = llama.LlamaRotaryEmbedding(
        llama.LlamaConfig(hidden_size=128, num_attention_heads=2, rope_parameters=parameters)
    )
    op = make(ctx, RopeConfig(2, 64, num_kv_heads=1, base=5e5, scaling=scaling), [0, 40])
    np.testing.assert_allclose(op._frequencies(), rotary.inv_freq, rtol=1e-6)
    # Its angles are FP32, and so only at small positions exact enough to compare.
    x = torch.randn(2, 4, 3, 64, generator=torch.Generator().manual_seed(0))
    cos, sin = rotary(x, torch.tensor([[0, 1, 2], [40, 41, 42]]))
    theirs = torch.cat([*llama.apply_rotary_pos_emb(x[:, :2], x[:, 2:3], cos, sin), x[:, 3:]], 1)
    x, theirs = (heads.transpose(1, 2).flatten(2).numpy() for heads in (x, theirs))
    np.testing.assert_allclose(run(op, x).output, theirs, atol=2e-5)


def test_angles_are_exact_at_any_position_whatever_was_built(ctx):
    positions = [0, 1, 65_535, 65_536, 100_000, 2**24 + 1, 10**8]
    x = np.tile([1.0] * 64 + [0.0] * 64, (len(positions), 1, 3))
    y = run(make(ctx, RopeConfig(1, 128), positions), x).output[:, 0]
    angles = np.outer(positions, 10000.0 ** -(np.arange(64) / 64))
    assert np.abs(y[:, :128] - np.hstack([np.cos(angles), np.sin(angles)])).max() < 2e-7
    assert (y[0] == x[0, 0]).all()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("heads_share_a_thread", [False, True])
def test_in_place(ctx, monkeypatch, interleaved, heads_share_a_thread):
    if heads_share_a_thread:
        monkeypatch.setattr("mila_py.ops.rope.cuda._ELEMENTS_TO_FILL", 0)
    config = RopeConfig(5, 24, num_kv_heads=2, rotary_dim=16, interleaved=interleaved)
    trial = Trial(make(ctx, config, [9, 300]), (2, 3, width_of(config)))
    trial.verify()
    x, grad = trial.inputs["input"], trial.output_grad
    trial.op.forward(x, x)
    trial.op.backward(x, grad, grad)
    assert (wide(x) == wide(trial.output)).all()
    assert (wide(grad) == wide(trial.input_grads["input"])).all()


def test_decoding_follows_the_positions_in_a_replay(ctx):
    op, row = make(ctx, RopeConfig(1, 8)), np.random.default_rng(0).normal(size=24)
    whole = run(op, np.tile(row, (1, 6, 1))).output
    x, y, positions = ctx.tensor([[row]]), ctx.empty((1, 1, 24)), ctx.zeros(1, "int32")
    op.set_positions(positions)
    graph = ctx.capture(lambda: op.forward(x, y))
    for position in (5, 2):
        positions.fill(position)
        graph.replay()
        assert (wide(y)[0, 0] == whole[0, position]).all()


def test_layers_that_share_a_workspace_keep_their_own_frequencies(ctx):
    build, x = BuildContext((1, 3, 24), workspace=Workspace()), np.ones((1, 3, 24))
    ops, y = [make(ctx, RopeConfig(1, 8, base=base)) for base in (10, 1e6)], ctx.empty(x.shape)
    for op in ops:
        op.build(build)
    for op in ops:
        op.forward(ctx.tensor(x), y)
        assert_close(y.numpy(), op.reference([x], {}))


def test_bad_configs_and_shapes_are_refused(cpu):
    for construct, error, message in (
        (lambda: RopeConfig(2, 7), ValueError, "rotary_dim must be even.*got 7"),
        (lambda: RopeConfig(2, 8, rotary_dim=10), ValueError, "at most head_dim, 8"),
        (lambda: RopeConfig(2, 8, num_kv_heads=0), ValueError, "num_kv_heads must be at least 1"),
        (lambda: RopeConfig(2, 8, base=0), ValueError, "base must be at least 1"),
        (lambda: RopeConfig(2, 8, scaling={"factor": 2}), TypeError, "a LinearRopeScaling, a"),
        (lambda: LinearRopeScaling(0), ValueError, "factor must be at least 1"),
        (lambda: Llama3RopeScaling(8, 4, 4), ValueError, "must be above low_freq_factor"),
        (lambda: make(cpu, RopeConfig(2, 8)).build((1, 2, 16)), ValueError, "= 48 features"),
    ):
        with pytest.raises(error, match=message):
            construct()
