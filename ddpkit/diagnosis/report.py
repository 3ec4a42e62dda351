"""What a diagnosis returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ddpkit.trace import Site, Timeout
from ddpkit.trace.display import Displayed

FORMAT = 1

FindingKind = Literal[
    "slow-rank",
    "missing-collective",
    "collective-mismatch",
    "argument-mismatch",
    "wait-cycle",
    "rank-failed",
    "group-mismatch",
    "startup",
    "absent-rank",
    "stalled-collective",
]
WarningKind = Literal["long-wait", "different-lines", "different-shapes", "nccl-order"]
Certainty = Literal["proven", "likely", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Mark:
    """The line where some ranks stand, with the note that is printed beside it."""

    ranks: list[int]
    site: Site | None
    op: str | None = None
    note: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {
            "ranks": list(self.ranks),
            "file": self.site.file if self.site else None,
            "line": self.site.line if self.site else None,
            "op": self.op,
        }


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause. What was seen stands apart from what is guessed."""

    kind: FindingKind | WarningKind
    certainty: Certainty
    headline: str
    group: str | None = None
    seq: int | None = None
    culprits: list[int] = field(default_factory=list)
    waiting: list[int] = field(default_factory=list)
    sites: list[Mark] = field(default_factory=list)
    seen: list[str] = field(default_factory=list)
    likely: list[str] = field(default_factory=list)
    help: str = ""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"sites": [mark.to_dict() for mark in self.sites]}


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Displayed, view="report"):
    """Findings, the cause first, and warnings about what did not hang."""

    world_size: int | None
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    timeouts: list[Timeout] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # context that is neither, such as who waits
    sources: Mapping[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values."""
        return {
            "format": FORMAT,
            "world_size": self.world_size,
            "findings": [finding.to_dict() for finding in self.findings],
            "warnings": [warning.to_dict() for warning in self.warnings],
            "timeouts": [asdict(timeout) for timeout in self.timeouts],
            "notes": list(self.notes),
        }
