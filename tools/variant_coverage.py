"""A pytest plugin: `pytest -p tools.variant_coverage --every-variant`.

The run fails if a kernel variant that the package declares never ran on the simulator, or if one
of the package's kernels ran in a variant that it does not declare, which the kernel report would
therefore not compile.
"""

from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any

import pytest

from tools import gpusim
from tools.kernel_report.variants import PACKAGE, DeclarationError, Kernel, find_kernels


def gaps(kernels: Iterable[Kernel], executed: Set[str]) -> list[str]:
    lines = []
    for kernel in kernels:
        declared = {variant.expression for variant in kernel.variants}
        ran = {name for name in executed if name.partition("<")[0] == kernel.name}
        lines += [f"never executed: {name}" for name in sorted(declared - ran)]
        lines += [f"executed but not declared: {name}" for name in sorted(ran - declared)]
    return lines


class _Coverage:
    def __init__(self, kernels: list[Kernel]) -> None:
        self._kernels = kernels
        self._executed: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._executed.update(getattr(node, "workeroutput", {}).get("executed_kernels", ()))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._executed |= gpusim.install().executed
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["executed_kernels"] = sorted(self._executed)
        elif session.exitstatus == pytest.ExitCode.OK and gaps(self._kernels, self._executed):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = gaps(self._kernels, self._executed)
        count = sum(len(kernel.variants) for kernel in self._kernels)
        verdict = "FAILED: kernel variants" if lines else f"all {count} kernel variants executed"
        terminalreporter.section(verdict, red=bool(lines), green=not lines)
        for line in lines:
            terminalreporter.line(line)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--every-variant",
        action="store_true",
        help="fail unless the tests execute exactly the declared kernel variants",
    )
    parser.addoption(
        "--variants-under", type=Path, default=PACKAGE, help="the folder whose .cu files count"
    )


def pytest_report_header(config: pytest.Config) -> list[str]:
    if config.getoption("--every-variant") and gpusim.has_real_gpu():
        return ["kernel variants are not counted on a real GPU; set CUDA_VISIBLE_DEVICES=''"]
    return []


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("--every-variant") or gpusim.has_real_gpu():
        return
    root = config.getoption("--variants-under")
    try:
        kernels = find_kernels(root)
    except DeclarationError as error:
        raise pytest.UsageError(str(error)) from None
    if not kernels:
        raise pytest.UsageError(f"there are no kernels under {root}")
    config.pluginmanager.register(_Coverage(kernels))
