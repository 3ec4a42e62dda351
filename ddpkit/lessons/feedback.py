"""What a learner is told."""

from dataclasses import dataclass, field

from ddpkit.diagnosis import Report
from ddpkit.display import Displayed


@dataclass(frozen=True, kw_only=True, repr=False)
class Feedback(Displayed, view="feedback"):
    """The result of a check, a prediction or a drill."""

    passed: bool | None  # None when there is nothing to judge
    headline: str
    lines: list[str] = field(default_factory=list)
    report: Report | None = None
    folded: bool = True  # the report shows only on a click
