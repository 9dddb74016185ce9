"""Every schedule of every op against its reference. Those with the same launches run once."""

import math

import pytest

from mila_py.tuning import search, timer, tune


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """On a real GPU too, these tests take no timings."""
    monkeypatch.setattr(timer.HostClock, "time", lambda self, calls: math.nan)
    monkeypatch.setattr(search, "clock_for", lambda context: timer.HostClock())


def test_every_schedule_is_right(ctx, plain_case):
    op = plain_case.make(ctx, "fp32")
    report = tune(op, plain_case.shape, verbose=False)
    assert [candidate.outcome for candidate in report.rejected] == []
    assert len(report.candidates) + report.repeats == len(op.schedules)
    if str(ctx.device) != "cpu" and len(op.schedules) > 1:
        assert len(report.candidates) > 1, "no schedule changes what the op launches"
