/* Teams: the members of a job that are on GPUs of one machine, and sum by NCCL before they push.
 *
 * NCCL needs every member to make the same calls in the same order, which an interrupted round
 * cannot promise. So every change of members ends every team, and the next Open names new ones. */
#include "server/core/lead/job.h"

#include <string.h>

#include "common/text.h"

static bool is_willing(const struct member *member)
{
    return member && member->welcomed && !member->sitting_out && *member->place &&
           member->solo == SOLO_NO;
}

static void form_around(struct job *job, struct member *first)
{
    struct member *team[MAX_TRAINERS];
    uint32_t size = 0;
    for (uint32_t rank = first->rank; rank < job->world_size; rank++)
        if (is_willing(job->members[rank]) && strcmp(job->members[rank]->place, first->place) == 0)
            team[size++] = job->members[rank];
    if (size < 2) {
        text_format(first->nccl_reason, sizeof first->nccl_reason,
                    "no other trainer on its machine or in its pod can");
        return;
    }
    job->last_team++;
    for (uint32_t i = 0; i < size; i++) {
        team[i]->team = (struct teaming){.id = job->last_team, .size = size};
        team[i]->nccl_reason[0] = '\0';
    }
}

void teams_assign(struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member)
            continue;
        member->team = (struct teaming){0};
        if (member->solo == SOLO_FOR_NOW && job->roster_changed)
            member->solo = SOLO_NO;
    }
    for (uint32_t rank = 0; job_is_quorate(job) && rank < job->world_size; rank++)
        if (is_willing(job->members[rank]) && !job->members[rank]->team.id)
            form_around(job, job->members[rank]);
}

static size_t list_team(const struct job *job, uint64_t id, struct member **team)
{
    size_t count = 0;
    for (uint32_t rank = 0; id && rank < job->world_size; rank++)
        if (job->members[rank] && job->members[rank]->team.id == id)
            team[count++] = job->members[rank];
    return count;
}

/* Answering only once all have asked lets the trainers put a short deadline on NCCL itself. */
bool teams_hear_muster(struct job *job, struct member *member, const Wire__Frame *frame,
                       struct status *status)
{
    if (frame->muster->rendezvous.len != sizeof member->team.rendezvous)
        return fail_unexpected(status, frame, "with a rendezvous of the wrong size");
    struct member *team[MAX_TRAINERS];
    size_t count =
        frame->muster->team == member->team.id ? list_team(job, member->team.id, team) : 0;
    if (count == 0)
        return true;
    member->team.mustering = true;
    memcpy(member->team.rendezvous, frame->muster->rendezvous.data, frame->muster->rendezvous.len);
    for (size_t i = 0; i < count; i++)
        if (!team[i]->team.mustering)
            return true;
    Wire__Muster muster = WIRE__MUSTER__INIT;
    muster.team = member->team.id;
    muster.rendezvous =
        (ProtobufCBinaryData){sizeof team[0]->team.rendezvous, team[0]->team.rendezvous};
    for (size_t i = 0; i < count; i++) {
        team[i]->team.mustering = false;
        frame_send(team[i]->link, job->stamp, &muster.base, NULL);
    }
    return true;
}

void teams_hear_report(struct job *job, struct member *member, const Wire__TeamReport *report)
{
    if (!member->team.id || report->team != member->team.id)
        return;
    if (!*report->failure) {
        member->team.formed = true;
        return;
    }
    char reason[MAX_REASON_BYTES + 1];
    text_escape(reason, sizeof reason, report->failure);
    cluster_report(job->cluster, job->name,
                   "rank %u and those beside it stop using NCCL, and each pushes for itself: %s",
                   member->rank, reason);
    /* A team that once worked has most likely lost a member, which the lead will soon learn. */
    enum solo solo = member->team.formed ? SOLO_FOR_NOW : SOLO_FOR_GOOD;
    struct member *team[MAX_TRAINERS];
    for (size_t i = list_team(job, member->team.id, team); i-- > 0;) {
        team[i]->solo = solo;
        team[i]->team = (struct teaming){0};
        text_format(team[i]->nccl_reason, sizeof team[i]->nccl_reason, "%s", reason);
    }
    job->teams_changed = true;
    job->unsettled = true;
}
