"""The grid as widgets. They are reused from one refresh to the next, so no click is lost."""

import re
from collections.abc import Callable, Sequence
from itertools import zip_longest

from ddpkit.diagnosis import Finding
from ddpkit.diagnosis.queues.pairing import Position
from ddpkit.jupyter.dashboard import parts
from ddpkit.trace import Trace
from ddpkit.trace.words import name_ranks
from ddpkit.views import grid
from ddpkit.views.columns import MOST_COLUMNS, Cell
from ddpkit.views.markup import Piece, Styled, markup, note
from ddpkit.views.overview import state_of

OnStep = Callable[[list[int]], None]
OnPick = Callable[[Position], None]


class Board:
    """A row for each rank, with a Step button if there is an `on_step`."""

    def __init__(self, on_step: OnStep | None, on_pick: OnPick) -> None:
        self._on_step = on_step
        self._on_pick = on_pick
        self._lines: list[_Line] = []
        self._table = parts.box("board")
        self._footnote = parts.html()
        self.widget = parts.box("stack", self._table, self._footnote)

    def show(self, trace: Trace, findings: Sequence[Finding], picked: Position | None) -> None:
        layout = grid.lay_out(trace, findings, roll_call=True)
        needed = sum(1 + len(block.rows) for block in layout.blocks)
        self._lines += [
            _Line(self._on_step, self._on_pick) for _ in range(needed - len(self._lines))
        ]
        lines = iter(self._lines)
        for block in layout.blocks:
            headings = [Cell(words=heading) for heading in block.headings]
            next(lines).show(Styled(block.title, "strong"), "", [], headings, None)
            for row in block.rows:
                state = state_of(trace, trace.ranks[row.ranks[0]])
                if block is layout.blocks[0]:
                    next(lines).show(name_ranks(row.ranks), state, row.ranks, row.cells, picked)
                else:
                    next(lines).show(name_ranks(row.ranks), "", [], row.cells, picked)
        self._table.children = [line.widget for line in self._lines[:needed]]
        parts.show(self._footnote, note(layout.footnote()))


class _Line:
    def __init__(self, on_step: OnStep | None, on_pick: OnPick) -> None:
        self._ranks: list[int] = []
        self._can_step = on_step is not None
        self._name, self._state = parts.html("name"), parts.html("state")
        self._step = parts.button("", "", lambda: on_step(self._ranks) if on_step else None)
        self._slots = [_Slot(on_pick) for _ in range(MOST_COLUMNS)]
        slots = (slot.widget for slot in self._slots)
        self.widget = parts.box("line", self._name, self._step, self._state, *slots)

    def show(
        self,
        name: Piece,
        state: Piece,
        ranks: list[int],
        cells: Sequence[Cell],
        picked: Position | None,
    ) -> None:
        self._ranks = ranks
        parts.show(self._name, markup([name]))
        parts.show(self._state, markup([state]))
        steps = self._can_step and bool(ranks)
        self._step.description = "Step" if steps else ""
        self._step.tooltip = f"world.step({ranks[0] if len(ranks) == 1 else ranks})" * steps
        parts.with_classes(self._step, "step" if steps else "blank")
        for slot, cell in zip_longest(self._slots, cells):
            slot.show(cell or Cell(), picked)


class _Slot:
    def __init__(self, on_pick: OnPick) -> None:
        self._position: Position | None = None
        self.widget = parts.button(
            "", "", lambda: on_pick(self._position) if self._position else None
        )

    def show(self, cell: Cell, picked: Position | None) -> None:
        self._position = cell.position
        styled = cell.styled()
        look = f"cell {styled.look}" if styled.text else "blank"
        if cell.position is None:
            look += " inert"
        elif cell.position == picked:
            look += " picked"
        # A narrow button cuts off its end, and the number is what tells buckets apart.
        self.widget.description = re.sub(r"all_reduce \((bucket \d+)\)", r"\1", styled.text)
        self.widget.tooltip = f"{styled.text}. Click to see it on every rank" * bool(cell.position)
        parts.with_classes(self.widget, look)
