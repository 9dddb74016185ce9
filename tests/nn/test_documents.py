"""`set_documents` reaches every sequence op, or changes nothing."""

import numpy as np
import pytest

import mila_py as mila
from mila_py import nn, ops


def test_a_replay_reads_new_documents_and_a_new_part_takes_them(ctx):
    def pooling(mode):
        return ops.PoolingOp(ctx, ops.PoolingConfig(mode))

    model, x = nn.Sequential(pooling("last")), ctx.tensor(np.arange(4.0).reshape(1, 4, 1))
    model.set_documents(documents := ctx.tensor([[0, 1, 1, 1]]), 2)
    model[0] = pooling("first")
    model.build(x.shape)
    outputs = []
    graph = ctx.capture(lambda: outputs.append(model.forward(x)))
    model.set_documents(documents, 2)
    documents.copy_from([[7, 7, 7, 2]])
    graph.replay()
    assert outputs[0].numpy().tolist() == [[0], [3]]


def test_an_op_that_may_mix_them_is_refused(cpu):
    class Centered(mila.ArrayOperation):
        def array_forward(self, xp, x):
            return x - x.mean(1, keepdims=True)

    model = nn.Sequential(rope := ops.RopeOp(cpu, ops.RopeConfig(1, 2)), Centered(cpu))
    with pytest.raises(TypeError, match="Centered may mix"):
        model.set_documents(cpu.tensor([[0, 1]]))
    assert rope.documents is None
