"""The diagnosis of real ranks, against an interpreter that shares no code with it."""

from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ddpkit
from tests.integration.corpus.verdicts import at_rest

RANKS = range(4)
GROUPS = {"all": (0, 1, 2, 3), "also all": (0, 1, 2, 3), "low": (0, 1), "high": (1, 2, 3)}


class Call(NamedTuple):
    op: str
    group: str
    size: int
    waits: bool  # at once; otherwise at the end of the program
    peer: int | None = None


def queue_of(rank, call):
    if call.peer is None:
        return call.group, GROUPS[call.group]
    return "messages", (rank, call.peer) if call.op == "send" else (call.peer, rank)


def interpret(programs):
    """The ranks that end up blocked. A call ends when its queue agrees up to and including it."""
    queues, pending, counters = {}, {rank: [] for rank in RANKS}, dict.fromkeys(RANKS, 0)

    def has_finished(queue, length):
        heads = [queues[queue].get(member, [])[:length] for member in queue[1]]
        return all(len(head) == length and head == heads[0] for head in heads)

    def is_blocked(rank):
        at_end = counters[rank] == len(programs[rank])
        return any((waits or at_end) and not has_finished(*key) for waits, key in pending[rank])

    while ready := [r for r in RANKS if counters[r] < len(programs[r]) and not is_blocked(r)]:
        rank = ready[0]
        call = programs[rank][counters[rank]]
        counters[rank] += 1
        queue = queue_of(rank, call)
        mine = queues.setdefault(queue, {}).setdefault(rank, [])
        mine.append((call.op if call.peer is None else None, call.op != "barrier" and call.size))
        pending[rank].append((call.waits, (queue, len(mine))))
    return set(filter(is_blocked, RANKS))


PERFORM = """
    later = []
    for op, group, size, waits, peer in programs[rank]:
        tensor, options = torch.ones(size), {"group": groups[group], "async_op": not waits}
        if peer is not None:
            work = getattr(dist, op if waits else f"i{op}")(tensor, peer)
        elif op == "barrier":
            work = dist.barrier(**options)
        elif op == "broadcast":
            work = dist.broadcast(tensor, 1, **options)
        else:
            work = dist.all_reduce(tensor, **options)
        if not waits:
            later.append(work)
    for work in later:
        work.wait()
"""


ops = st.sampled_from(["all_reduce", "broadcast", "barrier"])


@st.composite
def worlds(draw):
    """A correct program, with up to two slips on single ranks."""
    programs = [[] for _ in RANKS]
    for _ in range(draw(st.integers(1, 7))):
        size, waits = draw(st.integers(1, 2)), st.booleans()
        if draw(st.integers(0, 2)):
            op, group = draw(ops), draw(st.sampled_from(list(GROUPS)))
            for rank in GROUPS[group]:
                programs[rank].append(Call(op, group, size, draw(waits)))
        else:
            sender, receiver, *_ = draw(st.permutations(RANKS))
            programs[sender].append(Call("send", "all", size, draw(waits), receiver))
            programs[receiver].append(Call("recv", "all", size, draw(waits), sender))

    slips = st.sampled_from(["drop", "repeat", "move", "move", "resize", "other op"])
    for slip in draw(st.lists(slips, max_size=2)):
        if not (program := draw(st.sampled_from(programs))):
            continue
        call = program.pop(index := draw(st.integers(0, len(program) - 1)))
        if slip == "repeat":
            program[index:index] = [call, call]
        elif slip == "move":
            program.insert(draw(st.integers(0, len(program))), call._replace(waits=True))
        elif slip == "resize":
            program.insert(index, call._replace(size=3))
        elif slip == "other op":
            program.insert(index, call if call.peer is not None else call._replace(op=draw(ops)))
    return programs


@pytest.fixture(scope="module")
def ranks():
    with ddpkit.spawn(len(RANKS), backend="gloo") as world:
        world.push(members=GROUPS)
        world.run("groups = {name: dist.new_group(ranks) for name, ranks in members.items()}")
        yield world


@settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(worlds())
def test_the_same_ranks_hang_as_in_the_model(ranks, programs):
    ranks.cancel()
    ranks.push(programs=[[tuple(call) for call in program] for program in programs])
    ranks.run(PERFORM)
    report = at_rest(ranks)
    blocked = interpret(programs)

    assert {rank.rank for rank in ranks.snapshot().ranks if rank.state == "waiting"} == blocked
    assert bool(report.findings) == bool(blocked), report
    waiting = {rank for finding in report.findings for rank in finding.waiting}
    culprits = {rank for finding in report.findings for rank in finding.culprits}
    assert waiting <= blocked <= waiting | culprits, report
