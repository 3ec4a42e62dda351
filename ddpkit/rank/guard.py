"""Guard mode: a call reaches the back end only when its peers have issued a matching one.

Each member votes for a collective by posting a digest of it to the others, and all come to the
same decision. A send is offered to its receiver, which accepts it when it has a recv for it. The
back end never sees a call that cannot finish, so a held call can be taken back.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ddpkit.rank.calls import Call, Ledger
from ddpkit.rank.groups import Group
from ddpkit.rank.mailbox import ACCEPT, INTENT, OFFER, VOTE, Letter, Mailbox
from ddpkit.rank.ops import digest
from ddpkit.rank.status import Status
from ddpkit.wire.journal import HELD


@functools.lru_cache(maxsize=1024)
def _key(group: Group) -> int:
    return digest((group.name, group.members))


@dataclass(slots=True)
class _Tally:
    voters: set[int] = field(default_factory=set)
    digest: int | None = None
    agreed: bool = True
    balance: int = 0

    def add(self, letter: Letter) -> None:
        self.voters.add(letter.sender)
        self.agreed &= self.digest in (None, letter.digest)
        self.digest = letter.digest
        self.balance += letter.balance

    def is_unanimous(self, group: Group) -> bool:
        complete = len(self.voters) == len(group.members)
        return complete and self.agreed and not self.balance % 2**64


def _ballot(kind: int, call: Call, seq: int) -> Letter:
    about = call.description
    me = about.group.members[about.group.index]
    return Letter(kind, me, _key(about.group), seq, about.digest, about.balance)


class Guard:
    """The caller holds the lock."""

    def __init__(self, mailbox: Mailbox, ledger: Ledger, launch: Callable[[Call], None]) -> None:
        self.frozen = False
        self._mailbox = mailbox
        self._ledger = ledger
        self._hand_over = launch
        self._held: dict[int, deque[Call]] = defaultdict(deque)  # by group
        self._tallies: dict[tuple[int, int], _Tally] = defaultdict(_Tally)  # by group and seq
        self._sends: list[Call] = []
        self._recvs: list[Call] = []
        self._offers: list[Letter] = []
        mailbox.handlers |= {VOTE: self._count, OFFER: self._consider, ACCEPT: self._send}

    def hold(self, call: Call) -> None:
        record, group = call.description.record, call.description.group
        if record.op == "send":
            self._sends.append(call)
            self._mailbox.post(_ballot(OFFER, call, record.tag or 0), (call.peer,))
        elif record.op == "recv":
            self._recvs.append(call)
            self._pair()
        else:
            vote = _ballot(VOTE, call, call.seq)
            self._held[vote.group].append(call)
            self._mailbox.post(vote, group.members)
            self._count(vote)
        if not call.blocking:  # its caller may not wait for it until much later
            self._mailbox.attend(lambda: call.state != HELD, span=0)

    def thaw(self) -> None:
        self.frozen = False
        self._pair()

    def absent(self, call: Call) -> set[int]:
        group = call.description.group
        return set(group.members) - self._tallies.get((_key(group), call.seq), _Tally()).voters

    def forget(self) -> None:
        """Launch what the peers may have launched, and drop the rest. All ranks are frozen."""
        self._mailbox.collect()
        for pending in self._held, self._tallies, self._sends, self._recvs, self._offers:
            pending.clear()

    def _launch(self, call: Call) -> None:
        self._ledger.start(call)
        self._hand_over(call)

    def _count(self, vote: Letter) -> None:
        self._tallies[vote.group, vote.number].add(vote)
        held = self._held[vote.group]
        while held and self._tallies[vote.group, held[0].seq].is_unanimous(
            held[0].description.group
        ):
            del self._tallies[vote.group, held[0].seq]
            self._launch(held.popleft())

    def _consider(self, offer: Letter) -> None:
        self._offers.append(offer)
        self._pair()

    def _pair(self) -> None:
        if self.frozen:
            return
        taken: set[int] = set()  # offers that a mismatched recv holds up for good
        for recv in list(self._recvs):
            offer = next((o for o in self._offers if id(o) not in taken and _is_for(o, recv)), None)
            if offer is None:
                continue
            if recv.peer < 0:
                self._ledger.choose_source(recv, offer.sender)
            if offer.digest != recv.description.digest:
                taken |= {id(other) for other in self._offers if _is_for(other, recv)}
                continue
            self._offers.remove(offer)
            self._recvs.remove(recv)
            self._mailbox.post(_ballot(ACCEPT, recv, offer.number), (offer.sender,))
            self._launch(recv)

    def _send(self, acceptance: Letter) -> None:
        send = next(call for call in self._sends if _is_for(acceptance, call))
        self._sends.remove(send)
        self._launch(send)


def _is_for(letter: Letter, call: Call) -> bool:
    about = call.description
    same_channel = letter.group == _key(about.group) and letter.number == about.record.tag
    return same_channel and call.peer in (-1, letter.sender)


class Scout:
    """Asks the peers whether they are about to make the same call, before anyone issues it.

    It only spares the world a round trip for each collective: when in doubt the rank pauses, and
    the world decides.
    """

    _PATIENCE = 0.05

    def __init__(self, status: Status, mailbox: Mailbox) -> None:
        self._status = status
        self._mailbox = mailbox
        self._tallies: dict[tuple[int, int], _Tally] = defaultdict(_Tally)
        mailbox.handlers[INTENT] = self._count

    def all_agree(self, call: Call, seq: int) -> bool:
        group, intent = call.description.group, _ballot(INTENT, call, seq)
        with self._status.lock:
            self._mailbox.post(intent, group.members)
            self._count(intent)
            tally = self._tallies[intent.group, seq]

            def all_are_in() -> bool:
                return len(tally.voters) == len(group.members)

            self._mailbox.attend(all_are_in)
            self._status.block(all_are_in, self._PATIENCE)
            for key in [key for key in self._tallies if key[0] == intent.group and key[1] <= seq]:
                del self._tallies[key]
            return tally.is_unanimous(group)

    def forget(self) -> None:
        self._tallies.clear()

    def _count(self, intent: Letter) -> None:
        self._tallies[intent.group, intent.number].add(intent)
        self._status.changed.notify_all()
