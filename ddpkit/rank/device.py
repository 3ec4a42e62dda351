"""Calls on a GPU, which return to the host before the device has run them."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ddpkit.rank import frames
from ddpkit.rank.calls import Call
from ddpkit.rank.flow import Flow
from ddpkit.rank.ops import Op
from ddpkit.wire.journal import INFERRED, RUNNING, WAITING

_POLL = 0.02
_STANDSTILL = 0.3


class DeviceWatcher:
    """Marks a call finished when the device has finished it.

    The host blocks later and outside the tap, in `.item()` say. So the rank counts as waiting when
    it has unfinished calls and its main thread stands still.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._watched: dict[Call, Callable[[], bool]] = {}
        self._thread: threading.Thread | None = None

    def pass_on(self, call: Call, op: Op, redispatch: Callable[[], Any]) -> Any:
        with self._flow.status.lock:
            self._flow.issue(call, started=True)
            self._watched[call] = lambda: False  # set-up and barriers block the host in the launch
            if self._thread is None:
                self._thread = threading.Thread(target=self._poll, name="ddpkit-gpu", daemon=True)
                self._thread.start()
        try:
            result = redispatch()
            self._watched[call] = completion(op.work_in(result))
        except Exception as error:
            self._flow.finish(call, error)
            self._watched[call] = lambda: True
            raise
        return result  # untouched: it may hold a null Work

    def _poll(self) -> None:
        status = self._flow.status
        position, moved_at, inferred = None, 0.0, False
        while True:
            time.sleep(_POLL)
            finished = [call for call, is_done in list(self._watched.items()) if is_done()]
            with status.lock:
                for call in finished:
                    self._flow.finish(call)
                    del self._watched[call]
                frame = frames.main_frame()
                now = frame and (id(frame), frame.f_lasti, next(reversed(self._watched), None))
                if now != position or not self._watched:
                    position, moved_at = now, time.monotonic()
                    if inferred and status.activity == WAITING:
                        status.publish(RUNNING)
                    inferred = False
                elif time.monotonic() - moved_at > _STANDSTILL and status.activity == RUNNING:
                    status.publish(WAITING, awaited=INFERRED)
                    inferred = True
                del frame
                if not self._watched:
                    self._thread = None
                    return


def completion(work: Any) -> Callable[[], bool]:
    """Tells whether the device has finished a call that has just been queued."""
    if work is not None:
        return work.get_future_result().done  # type: ignore[no-any-return]
    event = torch.cuda.Event()  # a synchronous call runs on the current stream
    event.record()
    return event.query
