#include "server/lead/job/teams.h"

#include <string.h>

#include "common/base/text.h"
#include "server/lead/job/job.h"

void teams_note_join(struct member *member, const Wire__Join *join)
{
    text_escape(member->nccl.reason, sizeof member->nccl.reason, join->nccl_reason);
}

static bool can_be_in_team(const struct member *member)
{
    return member_is_admitted(member) && !member->sitting_out && *member->place &&
           member->nccl.fallback == NCCL_FALLBACK_NONE;
}

/* Makes a team of the members in the same place as `first`, if there are at least two. */
static void form_team(struct job *job, struct member *first)
{
    struct member *team[MAX_TRAINERS];
    uint32_t size = 0;
    FOR_EACH_MEMBER (member, job)
        if (can_be_in_team(member) && strcmp(member->place, first->place) == 0)
            team[size++] = member;
    if (size < 2) {
        text_format(first->nccl.reason, sizeof first->nccl.reason,
                    "no other trainer on its machine or in its pod can");
        return;
    }
    job->last_team_id++;
    for (uint32_t i = 0; i < size; i++) {
        team[i]->nccl.team = (struct team_membership){.id = job->last_team_id, .size = size};
        team[i]->nccl.reason[0] = '\0';
    }
}

void teams_assign(struct job *job, bool members_changed)
{
    FOR_EACH_MEMBER (member, job) {
        member->nccl.team = (struct team_membership){0};
        if (members_changed && member->nccl.fallback == NCCL_FALLBACK_TEMPORARY)
            member->nccl.fallback = NCCL_FALLBACK_NONE;
    }
    if (!job_has_quorum(job))
        return;
    FOR_EACH_MEMBER (member, job)
        if (can_be_in_team(member) && !member->nccl.team.id)
            form_team(job, member);
}

/* The lead answers only once the whole team has asked. The trainers then know that all are about to
 * call NCCL, and can put a short deadline on it. */
bool teams_on_rendezvous(struct job *job, struct member *member, const Wire__Frame *frame,
                         struct status *status)
{
    const Wire__Rendezvous *request = frame->rendezvous;
    struct team_membership *team = &member->nccl.team;
    if (request->rendezvous.len != sizeof team->rendezvous)
        return fail_unexpected(status, frame, "with a rendezvous of the wrong size");
    if (!team->id || request->team != team->id)
        return true;
    team->at_rendezvous = true;
    memcpy(team->rendezvous, request->rendezvous.data, request->rendezvous.len);

    struct member *lowest = member;
    FOR_EACH_MEMBER (teammate, job) {
        if (teammate->nccl.team.id != team->id)
            continue;
        if (!teammate->nccl.team.at_rendezvous)
            return true;
        if (teammate->rank < lowest->rank)
            lowest = teammate;
    }
    Wire__Rendezvous answer = WIRE__RENDEZVOUS__INIT;
    answer.team = team->id;
    answer.rendezvous = (ProtobufCBinaryData){RENDEZVOUS_BYTES, lowest->nccl.team.rendezvous};
    FOR_EACH_MEMBER (teammate, job) {
        if (teammate->nccl.team.id == team->id) {
            teammate->nccl.team.at_rendezvous = false;
            frame_send(teammate->link, job->round.id, &answer.base, NULL);
        }
    }
    return true;
}

void teams_on_report(struct job *job, struct member *member, const Wire__TeamReport *report)
{
    if (!report->team || report->team != member->nccl.team.id)
        return;
    if (!*report->failure) {
        member->nccl.team.formed = true;
        return;
    }
    char reason[MAX_REASON_BYTES + 1];
    text_escape(reason, sizeof reason, report->failure);
    cluster_report(job->cluster, job->name,
                   "rank %u and those beside it stop using NCCL, and each pushes for itself: %s",
                   member->rank, reason);
    /* A team that once worked has most likely lost a member, which the lead will soon learn. */
    enum nccl_fallback fallback =
        member->nccl.team.formed ? NCCL_FALLBACK_TEMPORARY : NCCL_FALLBACK_PERMANENT;
    FOR_EACH_MEMBER (teammate, job) {
        if (teammate->nccl.team.id == report->team) {
            teammate->nccl = (struct member_nccl){.fallback = fallback};
            text_format(teammate->nccl.reason, sizeof teammate->nccl.reason, "%s", reason);
        }
    }
    job_round_request_attempt(job, ATTEMPT_TEAMS_CHANGED);
}
