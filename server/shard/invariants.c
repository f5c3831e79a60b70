#include "server/shard/invariants.h"

#include "server/shard/partition.h"

/* The param store allocates its sums on demand, and needs none if it owns no elements. */
static bool has_room_for_sums(const struct param_store *params)
{
    return params->sums || params->master_bytes == 0;
}

/* ---- The round */

/* What is true of the plan and the pushes in every phase. */
static const char *broken_in_any_phase(const struct round *round)
{
    if (round->plan && round->count == 0)
        return "a round with a plan has members";
    if (round->plan && !round_id_equal(frame_round_id(message_frame(round->plan)), round->round_id))
        return "the plan is for the open round";
    if (round->early.open && !round->early.expected_plan)
        return "early weights come from an expected plan";

    size_t bucket_count = round_layout(round)->bucket_count;
    size_t pushed_by_all = round_buckets_pushed(round, round->count);
    size_t pushed_by_lower_ranks = bucket_count;
    for (size_t i = 0; i < round->count; i++) {
        const struct contribution *contribution = &round->contributions[i];
        const struct session *session = contribution->session;
        if (contribution->buckets > bucket_count)
            return "a member pushes no more buckets than the shard has";
        if (session->absent && contribution->buckets < bucket_count)
            return "a round does not wait for an absent member";
        if (!session->absent && !session->region && contribution->buckets > pushed_by_lower_ranks)
            return "pushes are added in rank order";
        if (contribution->early_buckets > pushed_by_all)
            return "early weights are made only from complete sums";
        if (pushed_by_lower_ranks > contribution->buckets)
            pushed_by_lower_ranks = contribution->buckets;
    }

    if (round->applied > round->queued || round->queued > bucket_count)
        return "buckets are queued before they are applied, and only once";
    if (round->queued > 0 && !round_is_busy(round))
        return "the device works through the buckets only while the round measures or applies";
    if (round->applied > 0 && round->phase != ROUND_APPLYING)
        return "buckets are applied only after a decision";
    return NULL;
}

/* What a vote for the plan requires. It holds from the start of MEASURING until the round ends. */
static const char *broken_for_vote(const struct round *round)
{
    if (!round->plan)
        return "a vote needs the plan";
    if (round_buckets_pushed(round, round->count) < round_layout(round)->bucket_count)
        return "a vote needs every member's whole push";
    if (round_plan(round)->goal == WIRE__GOAL__GOAL_REDUCE && !has_room_for_sums(round->params))
        return "a vote for a reduce needs room for the mean";
    bool has_state = round->new_state && optimizer_share_is_full(round->new_state);
    if (round_plan(round)->optimizer_state && round->phase != ROUND_APPLYING && !has_state)
        return "a vote needs the plan's whole optimizer state";
    return NULL;
}

/* What is true, besides, once the shard has promised to apply the plan. */
static const char *broken_after_vote(const struct round *round)
{
    if (round_plan(round)->goal == WIRE__GOAL__GOAL_MEASURE)
        return "a plan that only measures gets no decision";
    if (!round->norm_measured || !round->tensor_norms_measured)
        return "a vote needs the norms that the plan asks for";
    return NULL;
}

/* What applying the plan requires, besides. */
static const char *broken_for_applying(const struct round *round)
{
    if (round->early.open)
        return "early weights end when the decision comes";
    if (round->applied_reduce != (round_plan(round)->goal == WIRE__GOAL__GOAL_REDUCE))
        return "a reduce writes only the sums, and no other plan does";
    for (size_t i = 0; i < round->count; i++) {
        const struct session *session = round->contributions[i].session;
        if (session_is_working(session) && session->cursor.next > round->applied)
            return "a bucket's new weights are sent only after they are applied";
    }
    return NULL;
}

const char *round_broken_invariant(const struct round *round)
{
    /* Each phase requires all that the phases before it do. */
    const char *broken = broken_in_any_phase(round);
    if (broken || round->phase == ROUND_GATHERING)
        return broken;
    broken = broken_for_vote(round);
    if (broken || round->phase == ROUND_MEASURING)
        return broken;
    broken = broken_after_vote(round);
    if (broken || round->phase == ROUND_VOTED)
        return broken;
    return broken_for_applying(round);
}

/* ---- Sessions, snapshots and loads */

static const char *broken_in_sessions(const struct partition *partition)
{
    const struct round *round = &partition->round;
    if (round->count != partition->session_count)
        return "the round's members are the partition's sessions";
    for (size_t i = 0; i < round->count; i++) {
        const struct contribution *contribution = &round->contributions[i];
        const struct session *session = partition->sessions[i];
        if (contribution->session != session)
            return "the round's members are the partition's sessions";

        enum session_phase phase = session->phase;
        bool connected = phase == SESSION_SHM_OFFERED || phase == SESSION_ATTACHED;
        bool in_handshake = phase == SESSION_DETACHED || phase == SESSION_SHM_OFFERED;
        if (connected != (session->link != NULL))
            return "a session has a link from its Attach until it is closed";
        if (phase == SESSION_DETACHED && session->region)
            return "a session gets a region only after its Attach";
        if (in_handshake && !session->absent && contribution->buckets > 0)
            return "a member pushes only after it has chosen a transport";
        if (phase == SESSION_ATTACHED && !session->region && !has_room_for_sums(partition->params))
            return "a member that pushes by gRPC needs room for the sum";
        if (session->cursor.next > session->cursor.end ||
            session->cursor.end > round_layout(round)->bucket_count)
            return "a member is sent no more buckets than the shard has";
        if (session->cursor.differences && session_is_sending(session) &&
            (!session->cursor.acknowledge || session->cursor.end > round->differences.end))
            return "differences are sent only from saved bases, and are to be acknowledged";
    }
    return NULL;
}

static const char *broken_in_export(const struct state_export *export)
{
    if (export->copy && !export->kept)
        return "a state copy belongs to the kept snapshot";
    if (export->copy && export->copy == export->spare)
        return "a snapshot's copy is not also the spare";
    if (state_export_is_busy(export) && !export->copy)
        return "a snapshot that is being copied has room for the copy";
    return NULL;
}

static const char *broken_in_import(const struct state_import *import)
{
    bool idle = import->phase == STATE_IMPORT_IDLE;
    bool committing = import->phase == STATE_IMPORT_COMMITTING;
    if (committing != state_copier_is_busy(&import->copier))
        return "a loaded state is copied into the param store only while it is committed";
    if (idle && (import->order || import->source || import->copy || import->new_state))
        return "an idle import holds nothing";
    if (idle)
        return NULL;

    if (!import->order)
        return "an import needs the lead's Load";
    if (!import->copy && !message_frame(import->order)->load->in_place)
        return "a load waits in a copy unless the job has no state to lose";
    if (import->phase != STATE_IMPORT_FILLING &&
        (!span_iter_is_over(&import->iter) || !optimizer_share_is_full(import->new_state)))
        return "a load is complete only with all of its spans";
    return NULL;
}

/* ---- The partition */

/* Which of the round, the export and the import may use the param store at the same time. */
static const char *broken_between_users_of_store(const struct partition *partition)
{
    bool applying = partition->round.phase == ROUND_APPLYING;
    bool committing = partition->import.phase == STATE_IMPORT_COMMITTING;
    if (state_export_is_busy(&partition->export) && (applying || committing))
        return "the state does not change while a snapshot of it is being copied";
    /* With no members there is no plan, so a commit also excludes applying. */
    if (committing && partition->session_count > 0)
        return "a job has no members while a load is committed";
    return NULL;
}

const char *partition_broken_invariant(const struct partition *partition)
{
    /* The sessions come first, because the round's invariants follow its pointers to them. */
    const char *broken = broken_in_sessions(partition);
    if (!broken)
        broken = round_broken_invariant(&partition->round);
    if (!broken)
        broken = broken_in_export(&partition->export);
    if (!broken)
        broken = broken_in_import(&partition->import);
    if (!broken)
        broken = broken_between_users_of_store(partition);
    return broken;
}
