"""Counting the members' votes on one call."""

import functools
from dataclasses import dataclass, field

from ddpkit.rank.calls.groups import Group
from ddpkit.rank.calls.ledger import Call
from ddpkit.rank.calls.operators import digest
from ddpkit.rank.guard.peers import PeerMessage


@functools.lru_cache(maxsize=1024)
def group_key(group: Group) -> int:
    return digest((group.name, group.members))


@dataclass(slots=True)
class Tally:
    voters: set[int] = field(default_factory=set)
    digest: int | None = None
    agreed: bool = True
    balance: int = 0
    gave_up: int | None = None  # a member whose own deadline for the call has passed

    def add(self, message: PeerMessage) -> None:
        self.voters.add(message.sender)
        self.agreed &= self.digest in (None, message.digest)
        self.digest = message.digest
        self.balance += message.balance

    def is_unanimous(self, group: Group) -> bool:
        complete = len(self.voters) == len(group.members)
        return complete and self.agreed and not self.balance % 2**64


def message_about(kind: int, call: Call, seq: int) -> PeerMessage:
    about = call.description
    me = about.group.members[about.group.index]
    return PeerMessage(kind, me, group_key(about.group), seq, about.digest, about.balance)
