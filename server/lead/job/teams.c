/* Teams: the members of a job that are on GPUs of one machine, and sum by NCCL before they push.
 *
 * NCCL needs every member to make the same calls in the same order, which an interrupted round
 * cannot promise. So every change of members ends every team, and the next Open names new ones. */
#include "server/lead/job/job.h"

#include <string.h>

#include "common/base/text.h"

static bool is_willing(const struct member *member)
{
    return member && member->admitted && !member->sitting_out && *member->place &&
           member->nccl_fallback == NCCL_FALLBACK_NONE;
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
        team[i]->team = (struct team_membership){.id = job->last_team, .size = size};
        team[i]->nccl_reason[0] = '\0';
    }
}

void teams_assign(struct job *job)
{
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        struct member *member = job->members[rank];
        if (!member)
            continue;
        member->team = (struct team_membership){0};
        if (member->nccl_fallback == NCCL_FALLBACK_TEMPORARY && job->members_changed)
            member->nccl_fallback = NCCL_FALLBACK_NONE;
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
bool teams_on_rendezvous(struct job *job, struct member *member, const Wire__Frame *frame,
                         struct status *status)
{
    if (frame->rendezvous->rendezvous.len != sizeof member->team.rendezvous)
        return fail_unexpected(status, frame, "with a rendezvous of the wrong size");
    struct member *team[MAX_TRAINERS];
    size_t count =
        frame->rendezvous->team == member->team.id ? list_team(job, member->team.id, team) : 0;
    if (count == 0)
        return true;
    member->team.rendezvousing = true;
    memcpy(member->team.rendezvous, frame->rendezvous->rendezvous.data,
           frame->rendezvous->rendezvous.len);
    for (size_t i = 0; i < count; i++)
        if (!team[i]->team.rendezvousing)
            return true;
    Wire__Rendezvous rendezvous = WIRE__RENDEZVOUS__INIT;
    rendezvous.team = member->team.id;
    rendezvous.rendezvous =
        (ProtobufCBinaryData){sizeof team[0]->team.rendezvous, team[0]->team.rendezvous};
    for (size_t i = 0; i < count; i++) {
        team[i]->team.rendezvousing = false;
        frame_send(team[i]->link, job->round_id, &rendezvous.base, NULL);
    }
    return true;
}

void teams_on_report(struct job *job, struct member *member, const Wire__TeamReport *report)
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
    enum nccl_fallback nccl_fallback =
        member->team.formed ? NCCL_FALLBACK_TEMPORARY : NCCL_FALLBACK_PERMANENT;
    struct member *team[MAX_TRAINERS];
    for (size_t i = list_team(job, member->team.id, team); i-- > 0;) {
        team[i]->nccl_fallback = nccl_fallback;
        team[i]->team = (struct team_membership){0};
        text_format(team[i]->nccl_reason, sizeof team[i]->nccl_reason, "%s", reason);
    }
    job->teams_changed = true;
    job->needs_new_attempt = true;
}
