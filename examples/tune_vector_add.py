"""Tune the vector add at two sizes, and read why there is so little to gain at either.

At 256 elements the launch is all of the cost. At 32M, memory is, and the default schedule is
already near its limit. One load, add and store for each element is the best that there is.
"""

import argparse
import tempfile
from pathlib import Path

import mila_py as mila
from mila_py.ops import ResidualConfig, ResidualOp
from mila_py.tuning import tune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--dtype", default="fp32", choices=("fp32", "fp16", "bf16"))
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 1 << 25], metavar="N")
    parser.add_argument("--records", type=Path, help="a file to keep the results in")
    options = parser.parse_args()
    if min(options.sizes) < 1:
        parser.error(f"--sizes must be at least 1, got {min(options.sizes)}")

    with tempfile.TemporaryDirectory() as folder:
        records = options.records or Path(folder, "records.jsonl")
        try:
            ctx = mila.create_context(options.device, tuning_records=records)
        except (ValueError, RuntimeError) as error:
            parser.error(str(error))
        add = ResidualOp(ctx, ResidualConfig(), options.dtype)
        for size in options.sizes:
            print(f"\n==== {size:,} elements ====\n")
            build = mila.BuildContext(size, mila.RuntimeMode.INFERENCE)  # Forward alone.
            tune(add, build, records=records)
            add.build(build)  # This takes the tuner's choice from the context's records.
            launch = add.source().partition("\n")[0]
            print(f"\nBuilt with {add.schedule}, it launches\n{launch}")


if __name__ == "__main__":
    main()
