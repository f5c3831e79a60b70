"""Elects the chief, which is the one trainer that logs, evaluates and saves, and waits for it.

After each step of the job, every member makes comparison rounds until nothing is left to do. That
is usually one round. A member says in each round all that the others need to know, so a trainer
can join or die between any two. A round ends only when every member has made some call, so the
others wait in it while the chief works, and find its message missing if it has died.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from stepwell._comparison import Topic
from stepwell._library import MAX_DISTINCT_VALUES
from stepwell._member import Member


class Message(NamedTuple):
    """One trainer's value in a round. A round lists equal values once."""

    is_chief: bool
    actions: list[str]
    """What this trainer knows to be due."""
    report: dict[str, Any] | None
    """This trainer's sums, with its rank, until a round has listed them."""
    outcome: bytes
    """What came of the actions, from the chief."""

    def encode(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.outcome

    @classmethod
    def decode(cls, value: bytes) -> "Message":
        header, _, outcome = value.partition(b"\n")
        is_chief, actions, report = json.loads(header)
        return cls(is_chief, actions, report, outcome)


class Participant(Protocol):
    """The training loop, as the rounds use it."""

    is_chief: bool

    def set_chief(self, is_chief: bool) -> None: ...

    def add_report(self, report: dict[str, Any]) -> None: ...


def agree(
    member: Member,
    own: Participant,
    actions: set[str],
    report: dict[str, Any],
    act: Callable[[set[str]], bytes],
) -> bytes | None:
    """Have the chief call `act` with the actions that any trainer asks for, and return its result.

    If any action is due, every trainer is first given every trainer's report. The result is None if
    none is due, or if this trainer has joined after the others finished.
    """
    rank = member.trainer.rank
    actions, outcome = set(actions), b""
    unsent = report if actions else None
    while True:
        message = Message(own.is_chief, sorted(actions), unsent, outcome)
        with member.calling():
            answer = member.ranks.compare(Topic.TRAINER_CONTROL, message.encode())
        heard = {sender: Message.decode(value) for sender, value in answer.values.items()}
        due = {action for each in heard.values() for action in each.actions}
        actions |= due
        for sender, each in heard.items():
            if each.report is not None:
                own.add_report(each.report)
                unsent = None if sender == rank else unsent

        # A chief keeps its role, since it has the open log files. A round leaves out a trainer that
        # has just joined, so such a one is elected only if no other is left.
        claimants = [sender for sender, each in heard.items() if each.is_chief]
        has_heard_all = len(heard) < MAX_DISTINCT_VALUES
        if claimants or has_heard_all:
            own.set_chief(rank == min(claimants or heard, default=None))
        if claimants and (result := heard[min(claimants)].outcome):
            return result
        if has_heard_all and not due:
            return None
        if has_heard_all and own.is_chief:
            outcome = act(due)
