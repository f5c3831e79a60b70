#include "tests/simulator/inquirer.h"

#include <inttypes.h>
#include <string.h>

#include "tests/simulator/network.h"

static bool names_someone(const char *message)
{
    static const char *const names[] = {"rank",          "shard",     "the lead at",  "job '",
                                        "the job is at", "the job's", "a checkpoint", "reader"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strstr(message, names[i]))
            return true;
    return false;
}

/* What may end a member of a job with min_trainers, which the loss of another must not. */
static bool is_personal(const char *message)
{
    return world.short_of_memory || strstr(message, "took its place") ||
           strstr(message, "was deleted") || strstr(message, "being restored") ||
           strstr(message, "training moved on");
}

static bool has_cause(const struct status *error)
{
    switch (error->code) {
    case CODE_DEADLINE:
        note(SEEN_TIMEOUT);
        return world.setting.hasty && names_someone(error->message);
    case CODE_ABORTED:
        note(SEEN_ABORTED);
        return world.rough && (!world.setting.min_trainers || is_personal(error->message));
    case CODE_DATA_LOSS:
        note(SEEN_DATA_LOSS);
        return world.rough;
    case CODE_EXHAUSTED:
        return world.short_of_memory || strstr(error->message, "the vault failed");
    case CODE_UNAVAILABLE:
        return world.rough && (world.short_of_memory || !strstr(error->message, "lost shard"));
    case CODE_INVALID:
        return (world.events[FAULT_RESIZE] > 0 && strstr(error->message, "they must agree")) ||
               (world.rough && strstr(error->message, "called push_weights"));
    case CODE_EXISTS:
    case CODE_NOT_FOUND:
    case CODE_PRECONDITION:
        return world.rough;
    default:
        return false;
    }
}

void check_error(const struct process *process, const struct status *error)
{
    trace(process->name, "gets error %d: %s", error->code, error->message);
    require(has_cause(error) && *error->message, "%s got error %d for no good reason: %s",
            process->name, error->code, error->message);
    if (error->code == CODE_DEADLINE)
        world.rough = true;
}

void check_wait(const struct process *process, uint64_t began_ms)
{
    require(world.now_ms - began_ms <= world.setting.timeout_ms + 2 * TICK_MS ||
                world.now_ms <= process->frozen_until_ms + 2 * TICK_MS,
            "%s waits past its deadline", process->name);
}

void check_read(const struct process *process, const struct state *state, size_t since)
{
    require(reference_find(state, since) != NO_STATE,
            "%s read step %" PRIu64 ", and got no one state of the job's", process->name,
            state->step);
    note(SEEN_READ);
}

struct link *dial_patiently(void *process, const char *address, const struct rpc_method *method)
{
    return network_dial(process, address, method, true);
}

void inquirer_begin(struct inquirer *inquirer, const struct model *model, const char *activity)
{
    struct process *process = inquirer->process;
    struct query_setup setup = {.job = JOB,
                                .address = LEAD_ADDRESS,
                                .timeout_ms = world.setting.timeout_ms,
                                .dialler = {dial_patiently, process},
                                .log = process_log(process),
                                .activity = activity,
                                .pass_fd = world.setting.regions ? server_hand_over : NULL};
    struct status status;
    trace(process->name, "begins to %s", model ? "read" : "save");
    inquirer->saves = !model;
    if (inquirer->saves)
        note(SEEN_SAVE_CALL);
    inquirer->since = reference_now();
    inquirer->began_ms = world.now_ms;
    inquirer->min_step = !activity && one_in(4) ? reference_state(inquirer->since)->step + 1 : 0;
    state_view(&inquirer->answer, true, &inquirer->view);
    struct reading_setup reading = {model, inquirer->min_step, inquirer->view.state_buffers,
                                    .device = world.device};
    inquirer->query = model ? query_read(&setup, &reading, world.now_ms, &status)
                            : query_save(&setup, NULL, world.now_ms, &status);
    if (!inquirer->query)
        check_error(process, &status);
}

static void check_answer(struct inquirer *inquirer)
{
    struct state *answer = &inquirer->answer;
    const char *name = inquirer->process->name;
    if (inquirer->saves) {
        size_t saved = vault_state(inquirer->query->answer);
        require(saved != NO_STATE &&
                    reference_find(reference_state(saved), inquirer->since) != NO_STATE,
                "%s was told of a checkpoint that is not of the job's present state", name);
        return;
    }
    for (size_t i = 0; i < TENSORS; i++)
        answer->arrays[i] =
            (uint8_t)((inquirer->view.lists[0][i] ? 1 : 0) | (inquirer->view.lists[1][i] ? 2 : 0));
    require(answer->step >= inquirer->min_step, "%s read a step before its min_step", name);
    /* One that has waited long may share a checkpoint's snapshot. */
    bool waited = world.now_ms - inquirer->began_ms >= 2000;
    check_read(inquirer->process, answer, waited ? 0 : inquirer->since);
}

bool inquirer_poll(struct inquirer *inquirer)
{
    struct query *query = inquirer->query;
    if (!query)
        return false;
    bool active = query_poll(query, world.now_ms);
    if (!query->over) {
        check_wait(inquirer->process, inquirer->began_ms);
        return active;
    }
    if (query->failure.code == CODE_OK)
        check_answer(inquirer);
    else
        check_error(inquirer->process, &query->failure);
    inquirer_end(inquirer);
    return true;
}

void inquirer_end(struct inquirer *inquirer)
{
    query_free(inquirer->query);
    inquirer->query = NULL;
}
