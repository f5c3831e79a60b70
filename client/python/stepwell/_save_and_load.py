"""A ShardedOptimizer's state dict: those of its wrapped optimizers, their hooks, and the cursor."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from stepwell._attachment import Attachment, run_hooks
from stepwell._cursor import pack_cursor
from stepwell._joined import StateDict, copy_state_dict, join_state_dicts, split_state_dict
from stepwell._member import Member
from stepwell._state_dict import OUR_KEY, check_mapping
from stepwell._trainer_side_attachment import TrainerSideAttachment, split_step_count


def save(
    member: Member,
    attachments: Sequence[Attachment],
    trainer_side_attachments: Sequence[TrainerSideAttachment],
) -> StateDict:
    """Return the joined state dict. The caller runs the hooks that come before a save."""
    overrides = {each: state.overrides() for each, state in member.states.items()}
    saved: dict[Any, StateDict] = {}
    cursor = None
    # Optimizers that run in the trainers can be saved after a close, unless the cursor matters.
    if overrides or member.trainer.is_member or member.batches.were_drawn:
        saved, cursor = member.transfer.save(overrides)
    for each in attachments:
        saved[each.wrapped] = each.run_hooks("state_dict", "post", saved[each.wrapped])
    for trainer_side in trainer_side_attachments:
        saved[trainer_side.wrapped] = trainer_side.state_dict(member.trainer.step_count)
    parts = [saved[each] for each in member.wrapped]
    joined = join_state_dicts(parts, [each.groups for each in member.wrapped])
    if cursor is not None:
        joined[OUR_KEY] = {**joined.get(OUR_KEY, {}), "cursor": cursor}
    return joined


def load(
    optimizer: Optimizer,
    member: Member,
    attachments: Sequence[Attachment],
    saved: StateDict | Sequence[StateDict],
) -> None:
    """Make `saved` the job's, and run the hooks of `optimizer` and of those that it wraps."""
    groups = [each.groups for each in member.wrapped]
    if isinstance(saved, list | tuple):
        saved = join_state_dicts(saved, groups)
    joined = run_hooks(optimizer, "load_state_dict", "pre", copy_state_dict(saved))
    member.finish_step()
    parts = dict(zip(member.wrapped, split_state_dict(joined, groups), strict=True))
    for each in attachments:
        parts[each.wrapped] = each.run_hooks("load_state_dict", "pre", parts[each.wrapped])
    state, options = member.transfer.read(parts)
    own_dicts = {}
    for wrapped, own in member.wrapped.in_trainers.items():
        own_dicts[own], step_count = split_step_count(parts[wrapped])
        state = state._replace(step_count=max(state.step_count, step_count))
    ours = check_mapping(repr(OUR_KEY), joined.get(OUR_KEY, {}))
    if "cursor" in ours:
        state = state._replace(cursor=pack_cursor(ours["cursor"]))
    with member.calling():
        is_taken = member.sync.load(state, own_dicts)
    if state.cursor is not None:
        member.batches.give_back_all()
    if not is_taken:
        return
    for each in attachments:
        each.finish_load(parts[each.wrapped], options[each.wrapped])
    for each in attachments:
        each.run_hooks("load_state_dict", "post")
    run_hooks(optimizer, "load_state_dict", "post")
