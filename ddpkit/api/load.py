"""`ddpkit.load`: a saved trace, with a world's views and verdict."""

from ddpkit.api.inspector import Inspector
from ddpkit.readers import recordings
from ddpkit.readers.inputs import is_rank_file
from ddpkit.trace import Trace, file, storage
from ddpkit.trace.words import count


def load(path: storage.FilePath) -> "Recording":
    """Open what `world.save` or `ddpkit.record` wrote. It needs no torch and starts no process."""
    if (folder := storage.as_path(path)).is_dir():
        return Recording(
            recordings.read(list(filter(is_rank_file, folder.rglob("*"))), folder=folder)
        )
    return Recording(file.read(path))


class Recording(Inspector):
    """A world as it stood when it was saved."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def snapshot(self) -> Trace:
        """Where every rank stood, and what it had issued."""
        return self._trace

    def __repr__(self) -> str:
        backend = f" on {self._trace.backend}" if self._trace.backend else ""
        return f"<ddpkit recording: {count(len(self._trace.ranks), 'rank')}{backend}>"
