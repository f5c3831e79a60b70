#include "tests/simulator/callers.h"

#include <stdlib.h>
#include <string.h>

#include "common/wire/methods.h"
#include "stepwell/v1/state.pb-c.h"
#include "tests/simulator/call_checks.h"
#include "tests/simulator/checked_query.h"
#include "tests/simulator/checkpoints.h"
#include "tests/simulator/network.h"
#include "tests/simulator/samples.h"

enum {
    CALLERS = 3,
    OPERATOR = CALLERS - 1, /* this caller only deletes the job */
};

struct caller {
    struct process process;
    struct link *link; /* of a stock call */
    const struct rpc_method *method;
    size_t listed;        /* the tensors that a Consolidate call has listed so far */
    uint64_t state_bytes; /* that it has sent of the present tensor of the optimizer state */
    struct checked_query query;
};

static struct caller callers[CALLERS];
static struct optimizer_spec spec;

static void call(struct caller *caller, const struct rpc_method *method,
                 const ProtobufCMessage *request)
{
    caller->method = method;
    caller->listed = 0;
    caller->link = network_dial(&caller->process, LEAD_ADDRESS, method, true);
    if (caller->link && request)
        link_send(caller->link, request, NULL);
}

/* ---- Restore */

static void send_header_and_tensors(struct link *link, const struct model_state *state,
                                    const struct sim_optimizer_state *optimizer)
{
    Wire__StateHeader header = WIRE__STATE_HEADER__INIT;
    header.job = JOB;
    header.rule = "sgd";
    header.step = state->step;
    header.tensors = TENSORS + (uint32_t)optimizer->count;
    struct sim_cursor cursor;
    if (nonce_has_cursor(state->steps[0]))
        header.cursor = cursor_make(&cursor, state->steps[0]);
    Wire__StatePart part = WIRE__STATE_PART__INIT;
    part.part_case = WIRE__STATE_PART__PART_HEADER;
    part.header = &header;
    link_send(link, &part.base, NULL);

    Wire__TensorStatus tensors[TENSORS + MAX_STATE_TENSORS];
    Wire__TensorStatus *list[TENSORS + MAX_STATE_TENSORS];
    const char *moments[] = {MOMENT};
    for (size_t i = 0; i < TENSORS; i++) {
        tensors[i] = (Wire__TensorStatus)WIRE__TENSOR_STATUS__INIT;
        tensors[i].tensor = spec.model.tensors[i];
        tensors[i].rule = (char *)tensor_rule_name(i);
        tensors[i].steps = state->steps[i];
        tensors[i].moments = moments;
        tensors[i].n_moments = state->arrays[i] >> 1;
        list[i] = &tensors[i];
    }
    Wire__Tensor descriptions[MAX_STATE_TENSORS];
    for (size_t i = 0; i < optimizer->count; i++) {
        descriptions[i] = sim_optimizer_state_describe(optimizer, i);
        tensors[TENSORS + i] = (Wire__TensorStatus)WIRE__TENSOR_STATUS__INIT;
        tensors[TENSORS + i].tensor = &descriptions[i];
        list[TENSORS + i] = &tensors[TENSORS + i];
    }
    Wire__ListTensorsResponse listing = WIRE__LIST_TENSORS_RESPONSE__INIT;
    listing.tensors = list;
    listing.n_tensors = header.tensors;
    part.part_case = WIRE__STATE_PART__PART_TENSORS;
    part.tensors = &listing;
    link_send(link, &part.base, NULL);
}

static void send_array(struct link *link, const char *tensor, const char *moment, const void *data,
                       size_t bytes)
{
    if (bytes == 0)
        return;
    struct counted_buffer *buffer = counted_buffer_new(bytes);
    struct iovec part_bytes = {memcpy(buffer->bytes, data, bytes), bytes};
    Wire__Elements elements = WIRE__ELEMENTS__INIT;
    elements.tensor = tensor;
    elements.moment = moment;
    Wire__StatePart part = WIRE__STATE_PART__INIT;
    part.part_case = WIRE__STATE_PART__PART_ELEMENTS;
    part.elements = &elements;
    link_send(link, &part.base, &(struct payload){&part_bytes, 1, bytes, &buffer->refcount});
    refcount_release(&buffer->refcount);
}

static void restore(struct caller *caller)
{
    struct model_state *state = &caller->query.answer;
    uint64_t step = draw(8);
    nonce_state(nonce_draw_state(step, one_in(2)), state);
    call(caller, &METHOD_RESTORE, NULL);
    if (!caller->link)
        return;
    static struct sim_optimizer_state optimizer;
    sim_optimizer_state_make(&optimizer, state->optimizer_nonce);
    send_header_and_tensors(caller->link, state, &optimizer);
    for (size_t i = 0; i < TENSORS; i++)
        for (size_t array = 0; array < ARRAYS; array++)
            if (state->arrays[i] >> array & 1)
                send_array(caller->link, TENSOR_NAMES[i], array ? MOMENT : "",
                           state_array(state, i, array), tensor_elements(i) * sizeof(float));
    for (size_t i = 0; i < optimizer.count; i++)
        send_array(caller->link, optimizer.tensors[i].name, "", optimizer.words[i],
                   optimizer.elements[i] * dtype_bytes(optimizer.tensors[i].dtype));
    network_finish(caller->link);
}

/* ---- Consolidate */

static void on_state_part(struct caller *caller, const struct message *message)
{
    struct model_state *state = &caller->query.answer;
    const Wire__StatePart *part = (const Wire__StatePart *)message->body;
    if (part->part_case == WIRE__STATE_PART__PART_HEADER) {
        state_clear(state);
        state->step = part->header->step;
        state->samples = samples_of_cursor(part->header->cursor);
    } else if (part->part_case == WIRE__STATE_PART__PART_TENSORS) {
        for (size_t i = 0; i < part->tensors->n_tensors; i++) {
            const Wire__TensorStatus *entry = part->tensors->tensors[i];
            if (entry->tensor->optimizer)
                state->optimizer_digest += digest_of_description(entry->tensor);
            else
                state->steps[caller->listed++] = entry->steps;
        }
    } else if (strlen(part->elements->tensor) == 1) {
        /* Only the optimizer state's tensors have names of one letter, and they come in order. */
        if (part->elements->first == 0)
            caller->state_bytes = 0;
        state->optimizer_digest +=
            digest_of_payload(part->elements->tensor, caller->state_bytes, &message->payload);
        caller->state_bytes += message->payload.bytes;
    } else {
        size_t tensor = 0;
        while (tensor < BUFFER && strcmp(TENSOR_NAMES[tensor], part->elements->tensor) != 0)
            tensor++;
        size_t array = *part->elements->moment != '\0';
        state->arrays[tensor] |= (uint8_t)(1U << array);
        payload_copy(&(struct payload_reader){.payload = &message->payload},
                     state_array(state, tensor, array) + part->elements->first,
                     message->payload.bytes);
    }
}

/* ---- Polling */

/* Polls a stock client's call. A stock client does not retry, so any fault at all may fail it. */
static bool poll_call(struct caller *caller)
{
    struct link *link = caller->link;
    bool reads = caller->method == &METHOD_CONSOLIDATE;
    if (link->waiting) {
        if (reads)
            on_state_part(caller, link->waiting);
        link_skip(link);
        return true;
    }
    if (!link->ended)
        return false;
    require(link->status.code != CODE_INVALID && (!link->status.code || *link->status.message),
            "%s is refused: %s", caller->method->path, link->status.message);
    if (reads && link->status.code == CODE_OK)
        check_read(&caller->process, &caller->query.answer, 0);
    link_close(link, NULL);
    caller->link = NULL;
    return false;
}

static uint64_t poll_caller(struct process *process)
{
    struct caller *caller = (struct caller *)process;
    bool active = caller->link ? poll_call(caller) : checked_query_poll(&caller->query);
    if (active)
        return world.now_ms + one_in(4);
    return caller->query.core ? world.now_ms + TICK_MS / 2 : NEVER;
}

static bool is_idle(const struct caller *caller)
{
    return !caller->link && !caller->query.core;
}

static void make_stock_call(struct caller *caller, enum sim_event kind)
{
    Wire__ConsolidateRequest consolidation = WIRE__CONSOLIDATE_REQUEST__INIT;
    Wire__RestoreCheckpointRequest restoration = WIRE__RESTORE_CHECKPOINT_REQUEST__INIT;
    consolidation.job = restoration.job = JOB;
    uint64_t recent = checkpoints_newest() - earlier(draw(3), checkpoints_newest());
    consolidation.checkpoint = one_in(3) ? recent : 0;
    restoration.id = one_in(3) ? 0 : recent;
    world.in_harness = true;
    if (kind == FAULT_CONSOLIDATE)
        call(caller, &METHOD_CONSOLIDATE, &consolidation.base);
    else if (kind == FAULT_RESTORE_CHECKPOINT)
        call(caller, &METHOD_RESTORE_CHECKPOINT, &restoration.base);
    else if (kind == FAULT_RESTORE)
        restore(caller);
    else
        call(caller, &METHOD_GET_STATUS,
             &((Wire__GetStatusRequest)WIRE__GET_STATUS_REQUEST__INIT).base);
    world.in_harness = false;
}

bool callers_start(enum sim_event kind)
{
    struct caller *caller = is_idle(&callers[0]) ? &callers[0] : &callers[1];
    if (!is_idle(caller))
        return false;
    if (kind == FAULT_READ)
        checked_query_begin(&caller->query, &spec.model, NULL);
    else if (kind == FAULT_SAVE)
        checked_query_begin(&caller->query, NULL, "");
    else
        make_stock_call(caller, kind);
    process_wake(&caller->process);
    return true;
}

void callers_delete_job(void)
{
    Wire__DeleteJobRequest request = WIRE__DELETE_JOB_REQUEST__INIT;
    request.job = JOB;
    request.force = true;
    if (is_idle(&callers[OPERATOR]))
        call(&callers[OPERATOR], &METHOD_DELETE_JOB, &request.base);
}

bool callers_are_idle(void)
{
    return is_idle(&callers[0]) && is_idle(&callers[1]) && is_idle(&callers[OPERATOR]);
}

void callers_begin(void)
{
    struct status status;
    world.in_harness = true;
    if (!model_declare(&spec, &status))
        abort();
    world.in_harness = false;
    for (size_t i = 0; i < CALLERS; i++) {
        callers[i].process = (struct process){.poll = poll_caller};
        callers[i].query.process = &callers[i].process;
        world_add_process(&callers[i].process, "caller", i);
    }
}

void callers_end(void)
{
    for (size_t i = 0; i < CALLERS; i++) {
        link_close(callers[i].link, NULL);
        callers[i].link = NULL;
        checked_query_end(&callers[i].query);
    }
    optimizer_spec_free(&spec);
}
