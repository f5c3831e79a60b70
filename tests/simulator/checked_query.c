#include "tests/simulator/checked_query.h"

#include "tests/simulator/call_checks.h"
#include "tests/simulator/checkpoints.h"
#include "tests/simulator/network.h"
#include "tests/simulator/samples.h"
#include "tests/simulator/servers.h"

enum {
    FOLLOWED_READS = 4
};

static void begin(struct checked_query *query, const struct model *model, const char *activity)
{
    struct process *process = query->process;
    struct query_setup setup = {.job = JOB,
                                .address = LEAD_ADDRESS,
                                .timeout_ms = world.scenario.timeout_ms,
                                .dialler = {network_dial_when_ready, process},
                                .log = process_log(process),
                                .activity = activity,
                                .pass_fd = world.scenario.regions ? server_pass_fd : NULL};
    struct status status;
    trace(process->name, "begins to %s", model ? "read" : "save");
    query->saves = !model;
    if (query->saves)
        count_event(SEEN_SAVE_CALL);
    query->start_state = reference_now();
    query->began_ms = world.now_ms;
    query->min_step = !activity && one_in(4) ? reference_state(query->start_state)->step + 1 : 0;
    state_view(&query->answer, true, &query->view);
    struct query_read_setup reading = {model, query->min_step, query->view.state_buffers,
                                       .device = world.device, .cursor = &query->cursor};
    query->answer.optimizer_unread = true;
    query->fetches = model && !query->followed && world.scenario.optimizer_state && one_in(2);
    if (query->fetches)
        reading = (struct query_read_setup){
            model, query->min_step, .optimizer = {&query->tensors, &query->count, &query->memory}};
    if (query->followed)
        reading = (struct query_read_setup){model, query->min_step, .weights = query->view.lists[0],
                                            .device = world.device, .missing = query->missing};
    if (model)
        query->core = query_read(&setup, &reading, world.now_ms, &status);
    else
        query->core = query_save(&setup, NULL, world.now_ms, &status);
    if (!query->core)
        check_error(process, &status);
}

void checked_query_begin(struct checked_query *query, const struct model *model,
                         const char *activity)
{
    query->followed = model && !activity && one_in(2) ? model : NULL;
    query->reads_left = query->followed ? FOLLOWED_READS - 1 : 0;
    if (query->followed)
        state_clear(&query->answer);
    begin(query, model, activity);
}

static void check_weights(struct checked_query *query, size_t since)
{
    unsigned tensors = 0;
    for (size_t i = 0; i < TENSORS; i++)
        tensors |= (unsigned)!query->missing[i] << i;
    bool found = false;
    for (size_t i = since; i <= reference_now(); i++)
        found |= reference_state(i)->step == query->core->answer &&
                 state_assigned(reference_state(i)) == tensors &&
                 state_same_values(reference_state(i), &query->answer, tensors);
    require(found, "%s read weights that are not of its step", query->process->name);
    count_event(SEEN_READ);
}

static void check_fetched(struct checked_query *query, size_t since)
{
    uint64_t digest = digest_of_list(query->tensors, query->count);
    shm_release(query->memory);
    bool found = false;
    for (size_t i = since; i <= reference_now(); i++)
        found |= reference_state(i)->step == query->core->answer &&
                 reference_state(i)->optimizer_digest == digest;
    require(found, "%s fetched an optimizer state that is not of its step", query->process->name);
    count_event(SEEN_STATE_FETCH);
    count_event(SEEN_READ);
}

static void check_answer(struct checked_query *query)
{
    struct model_state *answer = &query->answer;
    const char *name = query->process->name;
    if (query->saves) {
        size_t saved = checkpoints_state(query->core->answer);
        require(saved != NO_STATE &&
                    reference_find(reference_state(saved), query->start_state) != NO_STATE,
                "%s was told of a checkpoint that is not of the job's present state", name);
        return;
    }
    /* The read has cleared the entries of the arrays that the job lacks. */
    for (size_t i = 0; i < TENSORS; i++)
        answer->arrays[i] =
            (uint8_t)((query->view.lists[0][i] ? 1 : 0) | (query->view.lists[1][i] ? 2 : 0));
    answer->samples = samples_of_cursor(data_cursor_wire(&query->cursor));
    require(query->core->answer >= query->min_step, "%s read a step before its min_step", name);
    /* A reader that has waited long may be given a checkpoint's snapshot, which can be older. */
    bool waited = world.now_ms - query->began_ms >= 2000;
    size_t since = waited ? 0 : query->start_state;
    if (query->fetches)
        check_fetched(query, since);
    else if (query->followed)
        check_weights(query, since);
    else
        check_read(query->process, answer, since);
}

bool checked_query_poll(struct checked_query *query)
{
    struct query *core = query->core;
    if (!core)
        return false;
    bool active = query_poll(core, world.now_ms);
    if (!core->over) {
        check_wait(query->process, query->began_ms);
        return active;
    }
    bool succeeded = core->failure.code == CODE_OK;
    if (succeeded)
        check_answer(query);
    else
        check_error(query->process, &core->failure);
    checked_query_end(query);
    if (succeeded && query->reads_left > 0) {
        query->reads_left--;
        begin(query, query->followed, NULL);
    }
    return true;
}

void checked_query_end(struct checked_query *query)
{
    query_free(query->core);
    query->core = NULL;
    data_cursor_free(&query->cursor);
}
