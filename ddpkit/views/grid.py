"""The grid of ranks by seq: a block for each queue, around the place where things stand."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from markupsafe import Markup

from ddpkit.diagnosis import Finding
from ddpkit.diagnosis.pairing import Pairing, Position, position
from ddpkit.trace import DEFAULT_GROUP, GROUP_CREATION, Collective, RankSnapshot, Trace
from ddpkit.views import signs
from ddpkit.views.markup import Styled, Table, note, output
from ddpkit.views.signs import Sign
from ddpkit.words import count, name_group, name_ranks

_COLUMNS = 5
MOST_CELLS = _COLUMNS + 1  # the last counts the calls beyond the others
_LOOK_BACK = 2  # finished columns before the first one that is not
_MOST_BLOCKS = 4
_MOST_ROWS = 12
_MOST_UNFOLDED = 8


@dataclass(frozen=True)
class Cell:
    sign: Sign | None = None
    words: str = ""
    position: Position | None = None

    def styled(self) -> Styled:
        return self.sign.on(self.words) if self.sign else Styled(self.words, "dim")


@dataclass(frozen=True)
class Row:
    ranks: list[int]
    cells: tuple[Cell, ...]


@dataclass(frozen=True)
class Block:
    title: str
    headings: list[str]
    rows: list[Row]


@dataclass(frozen=True)
class Grid:
    blocks: list[Block]
    left_out: list[str]

    def footnote(self) -> str:
        """The legend of the glyphs in use, and what did not fit."""
        cells = (cell for block in self.blocks for row in block.rows for cell in row.cells)
        used = dict.fromkeys(cell.sign for cell in cells if cell.sign and cell.words)
        legend = "   ".join(str(sign.on()) for sign in used)
        return f"{legend}   Not shown: {', '.join(self.left_out)}." if self.left_out else legend

    def text(self) -> str:
        return "\n".join(
            filter(None, ["\n\n".join(t.text() for t in self._tables()), self.footnote()])
        )

    def html(self) -> Markup:
        return Markup().join(table.html() for table in self._tables()) + note(self.footnote())

    def _tables(self) -> list[Table]:
        return [
            Table(
                [block.title, *block.headings],
                [[name_ranks(row.ranks), *map(Cell.styled, row.cells)] for row in block.rows],
            )
            for block in self.blocks
            if block.headings
        ]


def text(trace: Trace) -> str:
    return lay_out(trace).text()


def html(trace: Trace) -> str:
    return output(lay_out(trace).html())


def lay_out(trace: Trace, findings: Sequence[Finding] = (), *, roll_call: bool = False) -> Grid:
    """Ranks that agree share a row. Only `findings` can mark a rank as the odd one out.

    With `roll_call`, the first block lists all ranks, a row never mixes states, and in a small
    world every rank has its own row.
    """
    queues = _queues(trace, findings)
    chosen = sorted(queues, key=_Queue.urgency, reverse=True)[:_MOST_BLOCKS]
    chosen = [queue for queue in chosen if queue.is_current()] or chosen[:1]
    chosen.sort(key=lambda q: (q.group != DEFAULT_GROUP, len(q.group), q.group, q.point_to_point))
    if roll_call and not chosen:
        chosen = [_Queue(trace, DEFAULT_GROUP, False, [], [], findings)]

    unfolded = roll_call and len(trace.ranks) <= _MOST_UNFOLDED
    blocks: list[Block] = []
    left_out = []
    for queue in chosen:
        everyone = roll_call and not blocks
        headings, cells_of = queue.columns()
        ranks = trace.ranks if everyone else [trace.ranks[member] for member in queue.members]
        rows = _fold(ranks, cells_of, unfolded, by_state=everyone)
        if hidden := [rank for row in rows[_MOST_ROWS:] for rank in row.ranks]:
            left_out.append(f"{count(len(hidden), 'more rank')} of {queue.title}")
        blocks.append(
            Block(queue.title, headings, sorted(rows[:_MOST_ROWS], key=lambda r: r.ranks))
        )
    if more := sum(queue.is_current() and queue not in chosen for queue in queues):
        left_out.append(count(more, "more group"))
    return Grid(blocks, left_out)


def _fold(
    ranks: Iterable[RankSnapshot],
    cells_of: Callable[[RankSnapshot], tuple[Cell, ...]],
    unfolded: bool,
    by_state: bool,
) -> list[Row]:
    """The rarest kind of row comes first, to survive a cut."""
    rows: dict[object, Row] = {}
    for rank in ranks:
        cells = cells_of(rank)
        looks = tuple((cell.sign, cell.words) for cell in cells)
        key = (looks, unfolded and rank.rank, by_state and signs.rank_sign(rank))
        rows.setdefault(key, Row([], cells)).ranks.append(rank.rank)

    def kind(row: Row) -> object:
        return tuple(cell.sign for cell in row.cells)

    frequency = Counter(map(kind, rows.values()))
    return sorted(rows.values(), key=lambda row: frequency[kind(row)])


@dataclass(eq=False)
class _Queue:
    """The collectives of one group, or its sends and recvs."""

    trace: Trace
    group: str
    point_to_point: bool
    calls: list[Collective]
    mismatches: list[list[Collective]]
    findings: Sequence[Finding]

    @property
    def title(self) -> str:
        name = "new_group calls" if self.group == GROUP_CREATION else name_group(self.group)
        return f"{name}, send/recv" if self.point_to_point else name

    @property
    def members(self) -> list[int]:
        """No rank has issued a call in a new group while all are paused before the first."""
        return sorted(self.trace.groups.get(self.group) or {call.rank for call in self.calls})

    def urgency(self) -> tuple[bool, bool, float]:
        return (
            bool(self.mismatches),
            any(call.state != "finished" for call in self.calls),
            max(call.issued_at or 0 for call in self.calls),
        )

    def is_current(self) -> bool:
        mismatched, unfinished, latest = self.urgency()
        recent = latest >= (self.trace.since or 0) and self.group != GROUP_CREATION
        return mismatched or unfinished or recent

    def columns(self) -> tuple[list[str], Callable[[RankSnapshot], tuple[Cell, ...]]]:
        """The headings, and a function that gives a rank's cells under them."""
        return self._latest_transfers() if self.point_to_point else self._window_of_seqs()

    def _window_of_seqs(self) -> tuple[list[str], Callable[[RankSnapshot], tuple[Cell, ...]]]:
        known = {call.seq or 0: call for call in self.calls}
        differing = {calls[0].seq or 0 for calls in self.mismatches}
        open_seqs = {call.seq or 0 for call in self.calls if call.state != "finished"}
        focus = min(differing or open_seqs, default=None)
        start = len(known) if focus is None else sorted(known).index(focus) - _LOOK_BACK
        seqs = sorted(known)[max(min(start, len(known) - _COLUMNS), 0) :][:_COLUMNS]
        calls = {(call.rank, call.seq or 0): call for call in self.calls}
        members = set(self.members)

        def beyond(rank: RankSnapshot) -> int:
            return max(rank.last_seq.get(self.group, 0) - seqs[-1], 0) if seqs and seqs[-1] else 0

        overflows = any(map(beyond, self.trace.ranks))

        def cells_of(rank: RankSnapshot) -> tuple[Cell, ...]:
            if rank.rank not in members:
                return (Cell(),) * (len(seqs) + overflows)
            cells = [
                self._cell(call, seq in differing)
                if (call := calls.get((rank.rank, seq)))
                else Cell(signs.gap_sign(self.trace, rank, known[seq]), "", position(known[seq]))
                for seq in seqs
            ]
            more = Cell(words=f"+{beyond(rank):,} more" if beyond(rank) else "")
            return (*cells, more) if overflows else tuple(cells)

        headings = [
            f"seq {seq or 'unknown'}{', calls differ' * (seq in differing)}" for seq in seqs
        ]
        return headings + [""] * overflows, cells_of

    def _latest_transfers(self) -> tuple[list[str], Callable[[RankSnapshot], tuple[Cell, ...]]]:
        """Sends and recvs have no seq, so a row lists a rank's own in order."""
        by_rank: dict[int, list[Collective]] = defaultdict(list)
        for call in self.calls:
            by_rank[call.rank].append(call)
        width = min(max(map(len, by_rank.values())), _COLUMNS)
        differing = {position(calls[0]) for calls in self.mismatches}

        def cells_of(rank: RankSnapshot) -> tuple[Cell, ...]:
            calls = by_rank[rank.rank]
            first_open = next((i for i, c in enumerate(calls) if c.state != "finished"), len(calls))
            calls = calls[max(min(first_open, len(calls) - width), 0) :]
            cells = [self._cell(call, position(call) in differing) for call in calls[:width]]
            if len(calls) > width:
                cells[-1] = Cell(words=f"+{len(calls) - width + 1:,} more")
            return (*[Cell()] * (width - len(cells)), *cells)

        return [*["earlier"] * (width > 1), *[""] * (width - 2), "latest"], cells_of

    def _cell(self, call: Collective, differs: bool) -> Cell:
        words = signs.short_name(call, relative=len(self.trace.ranks) > _MOST_UNFOLDED)
        cell = Cell(signs.call_sign(call), words, position(call))
        if not differs:
            return cell
        rivals = next(calls for calls in self.mismatches if position(calls[0]) == cell.position)
        if call.point_to_point or len({rival.op for rival in rivals}) == 1:
            cell = replace(cell, words=f"{words} {signs.arguments(call)}")
        here = (f for f in self.findings if (f.group, f.seq) == (call.group, call.seq))
        blamed = any(call.rank in finding.culprits for finding in here)
        return replace(cell, sign=signs.BLAMED) if blamed else cell


def _queues(trace: Trace, findings: Sequence[Finding]) -> list[_Queue]:
    calls: dict[tuple[str, bool], list[Collective]] = defaultdict(list)
    for rank in trace.ranks:
        for call in (*rank.collectives, *filter(None, [rank.upcoming])):
            calls[call.group, call.point_to_point].append(call)
    # A log or a dump holds too little of each call to say here that two differ.
    mismatches: dict[tuple[str, bool], list[list[Collective]]] = defaultdict(list)
    if trace.origin == "live":
        for rivals in Pairing(trace.ranks, trace.groups, trace.since).mismatches:
            mismatches[rivals[0].group, rivals[0].point_to_point].append(rivals)
    return [_Queue(trace, *key, calls[key], mismatches[key], findings) for key in calls]
