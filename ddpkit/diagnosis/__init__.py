"""Pure functions from a Trace to a Report: one engine for queues, and one for what logs say."""

from ddpkit.diagnosis.logs import diagnose_logs
from ddpkit.diagnosis.queues import diagnose_queues
from ddpkit.diagnosis.report import Finding, Mark, Report
from ddpkit.trace import Trace

__all__ = ["Finding", "Mark", "Report", "diagnose"]


def diagnose(trace: Trace) -> Report:
    """Say what the trace shows, and no more."""
    if trace.origin == "log":
        return diagnose_logs(trace)
    report = diagnose_queues(trace)
    return diagnose_logs(trace, beside=report) if trace.evidence else report
