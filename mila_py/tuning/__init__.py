"""Searching an op's schedules. Each is checked against the reference before it is timed."""

from mila_py.tuning.report import Candidate, Report
from mila_py.tuning.search import tune
from mila_py.tuning.timer import Timing
from mila_py.tuning.verdict import Verdict

__all__ = ["Candidate", "Report", "Timing", "Verdict", "tune"]
