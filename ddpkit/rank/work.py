"""The Work that an asynchronous call returns, whether or not the back end has it yet."""

from collections import OrderedDict, deque
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ddpkit.rank.calls import Call
from ddpkit.rank.flow import Flow

_MOST_KEPT = 4096


class StandIn(dist.Work):
    """C++ holds only the base of this object: if Python collects the rest, `wait` never returns.

    So a stand-in is kept whole until someone has waited for it or taken its future, and after that
    as an empty shell, which holds no tensor, in case C++ waits for it twice.
    """

    _unclaimed: ClassVar[OrderedDict[int, "StandIn"]] = OrderedDict()
    _shells: ClassVar[deque["StandIn"]] = deque(maxlen=_MOST_KEPT)

    def __init__(self, flow: Flow, call: Call) -> None:
        super().__init__()
        self._flow = flow
        self._call: Call | None = call
        self._unclaimed[id(self)] = self
        if len(self._unclaimed) > _MOST_KEPT:
            self._unclaimed.popitem(last=False)

    def __del__(self) -> None:
        if self._call is not None and self._call.done:
            self._call = None
        self._shells.append(self)  # Python runs __del__ only once

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._unclaimed.pop(id(self), None)
        if self._call is not None:
            self._flow.wait(self._call, timeout.total_seconds() or None)
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        self._unclaimed.pop(id(self), None)
        return self._flow.future(self._live)

    def is_completed(self) -> bool:
        return self._live.done

    def is_success(self) -> bool:
        return self._live.error is None

    def exception(self) -> Exception | None:
        return self._live.error

    def result(self) -> list[torch.Tensor]:
        work = self.real()
        return [] if work is None else work.result()

    def source_rank(self) -> int:
        return self._live.description.group.members.index(self._live.peer)

    _source_rank = source_rank

    def real(self) -> dist.Work | None:
        """The back end's own Work, once it has finished."""
        self.wait()
        return self._live.work

    @property
    def _live(self) -> Call:
        assert self._call is not None
        return self._call
