"""Inputs that tests share: built traces, log lines, and a file of each released format."""

from pathlib import Path

FOLDER = Path(__file__).parent
LOGS = FOLDER.parents[1] / "notebooks" / "logs"
