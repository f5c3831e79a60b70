#include "tests/simulator/checkpoints.h"

#include <inttypes.h>
#include <string.h>

struct saved_checkpoints checkpoints;

uint64_t checkpoints_add(void)
{
    require(checkpoints.last_id < MAX_CHECKPOINTS, "no progress in %d saves", MAX_CHECKPOINTS);
    if (checkpoints.last_id < MAX_CHECKPOINTS)
        checkpoints.last_id++;
    struct saved_checkpoint *checkpoint = &checkpoints.by_id[checkpoints.last_id];
    memset(checkpoint, 0, offsetof(struct saved_checkpoint, contents));
    state_clear(&checkpoint->contents);
    return checkpoints.last_id;
}

void checkpoints_clear(void)
{
    for (uint64_t id = 1; id <= checkpoints.last_id; id++)
        message_free(checkpoints.by_id[id].record);
    checkpoints.last_id = 0;
    checkpoints.retired_id = 0;
    checkpoints.listed_id = 0;
}

static bool is_committed(uint64_t id)
{
    return id > 0 && id <= checkpoints.last_id && checkpoints.by_id[id].record;
}

bool checkpoints_has(uint64_t id)
{
    return is_committed(id) && !checkpoints.by_id[id].deleted;
}

static bool is_usable(uint64_t id)
{
    return checkpoints_has(id) && !checkpoints.by_id[id].damaged && id > checkpoints.retired_id;
}

uint64_t checkpoints_newest(void)
{
    uint64_t id = checkpoints.last_id;
    while (id > 0 && !is_usable(id))
        id--;
    return id;
}

bool checkpoints_can_be_found(void)
{
    for (uint64_t id = checkpoints.last_id; id > 0; id--)
        if (is_usable(id) && (id <= checkpoints.listed_id || !checkpoints.by_id[id].is_stale))
            return true;
    return false;
}

size_t checkpoints_state(uint64_t id)
{
    return is_committed(id) ? checkpoints.by_id[id].state : NO_STATE;
}

bool checkpoints_damage_newest(void)
{
    uint64_t id = checkpoints_newest();
    if (id == 0)
        return false;
    checkpoints.by_id[id].damaged = true;
    return true;
}

/* Returns whether the job's own leads saved a checkpoint that still serves as a measure. A stale
 * lead's later checkpoints may go on from it, and retention may then have deleted it for them. */
static bool is_own_measure(uint64_t id, uint64_t chosen_id)
{
    const struct saved_checkpoint *checkpoint = &checkpoints.by_id[id];
    bool is_superseded = is_committed(id) && checkpoint->deleted && !checkpoint->damaged &&
                         id < chosen_id && checkpoints.by_id[chosen_id].is_stale;
    return !checkpoint->is_stale && (is_usable(id) || is_superseded);
}

/* Until the end of a lead or a restore has left a branch, the right checkpoint is the newest that
 * the job's own leads have saved. A stale lead's will do only if it is no further back. */
void checkpoints_check_choice(uint64_t id)
{
    const uint64_t *events = world.events;
    uint64_t newest = checkpoints.last_id;
    while (newest > 0 && !is_own_measure(newest, id))
        newest--;
    if (id == newest || newest == 0 || events[FAULT_RESTORE_CHECKPOINT])
        return;

    const struct saved_checkpoint *chosen = &checkpoints.by_id[id];
    bool is_as_far = chosen->contents.step >= checkpoints.by_id[newest].contents.step;
    bool is_newer = id > newest && !chosen->is_stale;
    bool may_have_lost_lead = events[FAULT_KILL_LEAD] || world.short_of_memory ||
                              events[FAULT_STOP] || events[FAULT_STOP_ALL];
    require(is_as_far || is_newer || (id < newest && may_have_lost_lead) || events[FAULT_DAMAGE],
            "the job went back to checkpoint %" PRIu64 ", though %" PRIu64 " is further on", id,
            newest);
}
