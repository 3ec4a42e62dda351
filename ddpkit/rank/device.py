"""Calls on a GPU, which return to the host before the device has run them."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ddpkit.rank import completion, frames
from ddpkit.rank.calls import Call
from ddpkit.rank.flow import Flow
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
        self._watched: dict[Call, completion.IsDone] = {}
        self._thread: threading.Thread | None = None

    def pass_on(
        self,
        calls: list[Call],
        stream: torch.cuda.Stream,
        launch: Callable[[], Any],
        work_in: Callable[[Any], Any] = lambda work: work,
    ) -> Any:
        with self._flow.status.lock:
            for call in calls:
                self._flow.issue(call, started=True)
                self._watched[call] = lambda: False  # set-up and barriers block in the launch
            if self._thread is None:
                self._thread = threading.Thread(target=self._poll, name="ddpkit-gpu", daemon=True)
                self._thread.start()
        try:
            result = launch()
            is_done = completion.on_device(work_in(result), stream)
        except Exception as error:
            self._finish(calls, error)
            raise
        with self._flow.status.lock:
            self._watched.update(dict.fromkeys(calls, is_done))
        return result  # untouched: it may hold a null Work

    def _finish(self, calls: list[Call], error: Exception | None = None) -> None:
        with self._flow.status.lock:
            for call in calls:
                self._flow.finish(call, error)
                del self._watched[call]

    def _reap(self) -> None:
        for call, is_done in list(self._watched.items()):
            try:
                if is_done():
                    self._finish([call])
            except RuntimeError as error:
                self._finish([call], error)

    def _poll(self) -> None:
        status = self._flow.status
        position, moved_at, inferred = None, 0.0, False
        while True:
            time.sleep(_POLL)
            self._reap()
            with status.lock:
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
