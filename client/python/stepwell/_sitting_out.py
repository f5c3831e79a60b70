"""Follows the other trainers' rounds, for a script's `sit_out` or for a sampler with no share."""

import contextlib
from collections.abc import Callable, Iterator

from stepwell._errors import Rejoined
from stepwell._member import Member


def follow_rounds(member: Member, each_step: Callable[[], object] | None) -> Iterator[bool]:
    """Sit out one round for each item. The item is False if no trainer has any work left.

    `each_step` is called once for each step that the job gains. Steps that are made again after a
    rollback do not count twice.
    """
    counted = member.trainer.step_count
    with contextlib.suppress(Rejoined):
        member.begin_sitting_out()
    while True:
        others_work = True
        with contextlib.suppress(Rejoined):
            others_work = member.follow_round() or member.trainer.others_have_shares
        while each_step and counted < member.trainer.step_count:
            counted += 1
            each_step()
        yield others_work
