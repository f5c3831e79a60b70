/* Teams: the members of a job that are on GPUs of one machine, and sum by NCCL before they push.
 *
 * NCCL needs every member to make the same calls in the same order, which an interrupted round
 * cannot promise. So every change of members ends every team, and the next Open names new ones. */
#pragma once

#include "server/lead/cluster.h"

struct job;
struct member;

/* All zero for a member that is in no team. */
struct team_membership {
    uint64_t id;
    uint32_t size;
    bool at_rendezvous; /* the member has sent its Rendezvous, and waits for its teammates' */
    bool formed;        /* the member has reported that NCCL works */
    uint8_t rendezvous[RENDEZVOUS_BYTES];
};

/* Whether a member pushes for itself because NCCL has failed it. */
enum nccl_fallback {
    NCCL_FALLBACK_NONE,
    NCCL_FALLBACK_TEMPORARY, /* until the job's members change */
    NCCL_FALLBACK_PERMANENT,
};

/* Starts zeroed. */
struct member_nccl {
    struct team_membership team;
    enum nccl_fallback fallback;
    char reason[MAX_REASON_BYTES + 1]; /* why the member is in no team, for status */
};

void teams_note_join(struct member *member, const Wire__Join *join);

/* Ends every team, and groups the members anew. */
void teams_assign(struct job *job, bool members_changed);

/* These two drop a message about a team that has ended. */
bool teams_on_rendezvous(struct job *job, struct member *member, const Wire__Frame *frame,
                         struct status *status);
void teams_on_report(struct job *job, struct member *member, const Wire__TeamReport *report);
