from mila_py.compute import BuildContext, RuntimeMode
from mila_py.ops.common.check_cases import Case
from mila_py.ops.linear.op import LinearConfig, LinearOp

_INT8, _INT4 = (LinearConfig(83, 21, quantization=name) for name in ("int8", "int4"))
_INT4_NO_BIAS = LinearConfig(83, 21, has_bias=False, quantization="int4")
_ONE_ROW, _FEW_ROWS = (BuildContext((rows, 83), RuntimeMode.INFERENCE) for rows in (1, 7))
_PLAIN = LinearConfig(88, 21)
_PLAIN_ONE, _PLAIN_FEW = (BuildContext((rows, 88), RuntimeMode.INFERENCE) for rows in (1, 3))

CASES = [
    Case("aligned", LinearOp, LinearConfig(72, 264), (37, 72)),
    Case("odd", LinearOp, LinearConfig(33, 19), (3, 7, 33), offset=1),
    Case("one-row", LinearOp, LinearConfig(200, 67), (1, 200)),
    Case("no-bias", LinearOp, LinearConfig(8, 16, has_bias=False), (5, 8)),
    Case("deep", LinearOp, LinearConfig(610, 600), (270, 610), narrow_gradients=("weight", "bias")),
    Case("inference-one-row", LinearOp, _PLAIN, _PLAIN_ONE),
    Case("inference-few-rows", LinearOp, _PLAIN, _PLAIN_FEW),
    Case("int8-one-row", LinearOp, _INT8, _ONE_ROW),
    Case("int4-one-row", LinearOp, _INT4, _ONE_ROW),
    Case("int8-few-rows", LinearOp, _INT8, _FEW_ROWS),
    Case("int4-few-rows", LinearOp, _INT4, _FEW_ROWS),
    Case("int4-many-rows", LinearOp, _INT4_NO_BIAS, (35, 83), offset=1),
]
