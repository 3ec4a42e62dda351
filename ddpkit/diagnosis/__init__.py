"""Pure functions from a Trace to a Report."""

from ddpkit.diagnosis.job import diagnose_job
from ddpkit.diagnosis.live import diagnose_live
from ddpkit.diagnosis.report import Finding, Mark, Report
from ddpkit.trace import Trace

__all__ = ["Finding", "Mark", "Report", "diagnose"]


def diagnose(trace: Trace) -> Report:
    """Say what the trace shows, and no more."""
    if trace.recorded:
        return diagnose_job(trace)
    if trace.origin == "live":
        return diagnose_live(trace)
    from ddpkit.diagnosis.recorded import diagnose_recorded

    return diagnose_recorded(trace)
