"""The buttons. Each makes one call on the world, and shows that call."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ipywidgets as widgets

from ddpkit.jupyter.dashboard import parts
from ddpkit.jupyter.source import DashboardSource, Steerable
from ddpkit.trace.faults import Fault
from ddpkit.views.markup import note
from ddpkit.views.status import stand

# It gives the words to show after the call, if there are any.
_Move = Callable[[Steerable], object]


class Controls:
    def __init__(self, source: DashboardSource, on_move: Callable[[], None]) -> None:
        self._source = source
        self._on_move = on_move
        # A callback must not block, as Cancel can. One worker keeps the clicks in order.
        self._worker = ThreadPoolExecutor(1, "ddpkit-dashboard-moves")
        self._faults: dict[Fault, Any] = {}
        self._rank = widgets.Dropdown(options=range(source.world_size), description="Delay rank")
        self._seconds = widgets.FloatText(30, description="by")
        self._planted = parts.box("bar")
        self._echo = parts.html("echo")
        parts.show(self._echo, note("Each click shows its Python call here."))
        unit = parts.html()
        parts.show(unit, "s")
        self._rewind_button = self._button("Rewind", "world.rewind()", self._rewind)
        self.widget = parts.box(
            "bar",
            parts.button("Step all", "world.step()", lambda: self.step(None)),
            self._button("Run", "world.resume()", lambda world: world.resume(wait=False)),
            self._button("Pause", "world.pause()", lambda world: world.pause(wait=False)),
            self._rewind_button,
            self._button("Cancel", "world.cancel()", lambda world: world.cancel()),
            self._button("Restart", "world.restart()", lambda world: world.restart()),
            parts.with_classes(self._rank, "field apart"),
            parts.with_classes(self._seconds, "field"),
            unit,
            parts.button("Delay", "world.delay(rank, seconds)", self._delay),
        )
        self.feedback = parts.box("bar feedback", self._echo, self._planted)

    def step(self, ranks: list[int] | None) -> None:
        named = "" if ranks is None else ranks[0] if len(ranks) == 1 else ranks
        self._submit(f"world.step({named})", partial(_step, ranks=ranks))

    def show(self, faults: Sequence[Fault]) -> None:
        known = self._faults
        self._faults = {fault: known.pop(fault, None) or self._remover(fault) for fault in faults}
        self._planted.children = list(self._faults.values())
        for button in known.values():
            button.close()

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)
        self.show([])
        for widget in self.widget.children:
            widget.disabled = True

    def _button(self, label: str, call: str, move: _Move) -> Any:
        return parts.button(label, call, lambda: self._submit(call, move))

    def _remover(self, fault: Fault) -> Any:
        remove = self._button(f"{fault}  ✕", "world.remove(fault)", lambda w: w.remove(fault))
        return parts.with_classes(remove, "cell chip delayed")

    def _rewind(self, world: Steerable) -> None:
        """The rerun may be long, so another thread waits for it, and Cancel stays free."""
        tell = partial(self._make, "world.rewind()", lambda _: self._source.await_rewind())
        outcome = threading.Thread(target=tell, name="ddpkit-dashboard-rewind", daemon=True)
        world.rewind(wait=False)
        self._worker.submit(outcome.start)  # after this move has shown its own call

    def _delay(self) -> None:
        rank, seconds = self._rank.value, self._seconds.value
        call = f"world.delay({rank}, seconds={seconds:g})"
        self._submit(call, lambda world: world.delay(rank, seconds))

    def _submit(self, call: str, move: _Move) -> None:
        if not self._source.closed:
            self._worker.submit(self._make, call, move)

    def _make(self, call: str, move: _Move) -> None:
        parts.show(self._echo, note(f"{call} …"))
        try:
            remark = move(self._source.world)
            parts.show(self._echo, note(f"{call}: {remark}" if isinstance(remark, str) else call))
        except Exception as error:
            parts.show(self._echo, parts.problem(error, call))
        self._on_move()


def _step(world: Steerable, ranks: list[int] | None) -> str | None:
    before = world.snapshot()
    world.step(ranks, wait=False)
    chosen = before.ranks if ranks is None else [before.ranks[rank] for rank in ranks]
    if any(rank.state in ("paused", "running", "delayed") for rank in chosen):
        return None
    return f"nothing to step. {'; '.join(stand(before, ranks)[:2])}"
