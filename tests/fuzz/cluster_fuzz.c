/* Fuzzes the real lead and shards with sequences of requests.
 *
 * An input is a byte of options for the cluster, and then a list of operations. Real trainers send
 * most of the messages, so an input gets past the join whatever else it does. Its operations edit
 * those messages and their answers in flight, and forge calls of their own. No invariant may break,
 * and afterwards a new job must still train. */
#include <stdlib.h>
#include <string.h>

#include "common/wire/methods.h"
#include "server/lead/lead.h"
#include "stepwell/v1/state.pb-c.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/inline_storage.h"
#include "tests/fuzz/tamper.h"
#include "tests/fuzz/trainers.h"

/* An operation has OP_BYTES bytes: one for its kind, one for its target, and then the arguments
 * that are listed here. The target is a set of trainers, a forged call or a shard. */
enum cluster_op {
    OP_JOIN,    /* the options of trainers_join() */
    OP_COMMAND, /* a command, and its variant */
    OP_TAMPER,  /* as in tamper_schedule(), with the target as the delay */
    OP_CALL,    /* a method, and then as in tamper_forge() */
    OP_SEND,    /* as in tamper_forge() */

    /* The rest have no arguments. */
    OP_COPY, /* feeds the answers of a Consolidate call to a Restore call */
    OP_FINISH,
    OP_HANG_UP,
    OP_WAIT, /* for a time that the target chooses */
    OP_DRAIN,
    OP_KILL,
    OP_DAMAGE, /* the stored file that the target chooses */
    OP_KINDS,

    /* With this bit in the kind, the next operation comes after a few polls, and not once all is
     * quiet. */
    NO_SETTLE = 128,
};

enum {
    OP_BYTES = 12,
    MAX_OPS = 24,
    SCENARIO_OPS = 8,
    CHECK_NEW_JOB = 128, /* a bit of the cluster's options */
    CALLS = 4,
    NEW_JOB_TRAINER = FUZZ_TRAINERS - 1,
    READ_ONLY = 128, /* a bit of the byte that chooses a method */
};

/* The calls on which the input itself sends the messages. */
static struct forged_call {
    const struct rpc_method *method;
    struct link *link;
    bool finished; /* no more may be sent on it */
} calls[CALLS];

static void hang_up(struct forged_call *call)
{
    link_close(call->link, NULL);
    call->link = NULL;
}

static void dial(struct forged_call *call, const struct rpc_method *method, uint8_t how)
{
    hang_up(call);
    *call = (struct forged_call){method, harness_dial(NULL, how & 64 ? "s:2" : "s:1", method),
                                 !method->streams_requests};
    if (tamper_acceptor(call->link))
        tamper_acceptor(call->link)->read_only = how & READ_ONLY;
}

static void finish(struct forged_call *call)
{
    harness_settle();
    struct link *peer = tamper_acceptor(call->link);
    if (peer && !peer->waiting) {
        peer->finished = true;
        call->finished = true;
    }
}

static void call_method(struct forged_call *call, struct input *input)
{
    uint8_t how = input_byte(input);
    size_t index = how % 64 % (LEAD_METHODS + 1);
    dial(call, index < LEAD_METHODS ? lead_method(index) : &METHOD_EXCHANGE, how);
    tamper_forge(call->link, call->method->request, input);
}

static void consolidate_into_restore(struct forged_call *call)
{
    Wire__ConsolidateRequest request = WIRE__CONSOLIDATE_REQUEST__INIT;
    struct link *source = harness_dial(NULL, "", &METHOD_CONSOLIDATE);
    link_send(source, &request.base, NULL);
    harness_settle();
    dial(call, &METHOD_RESTORE, 0);
    for (; source->waiting; link_skip(source))
        link_send(call->link, source->waiting->body, &source->waiting->payload);
    link_close(source, NULL);
}

/* The low bits of `target` choose the trainers. Bit 3 has them join another job, and bit 4 has them
 * all claim rank 0. */
static void join_trainers(uint8_t target, uint8_t options)
{
    for (uint32_t index = 0; index < NEW_JOB_TRAINER; index++)
        if (target >> index & 1)
            trainers_join(index, target & 8 ? "other" : "job", target & 16 ? 0 : index, options);
}

static void command_trainers(uint8_t target, struct input *input)
{
    enum trainer_command command = (enum trainer_command)(input_byte(input) % COMMANDS);
    uint8_t variant = input_byte(input);
    for (uint32_t index = 0; index < NEW_JOB_TRAINER; index++)
        if (target >> index & 1)
            trainers_command(index, command, variant);
}

static void perform(enum cluster_op op, uint8_t target, struct input *input)
{
    trace("operation %d, for %u", op, target);
    struct forged_call *call = &calls[target % CALLS];
    switch (op) {
    case OP_JOIN:
        join_trainers(target, input_byte(input));
        break;
    case OP_COMMAND:
        command_trainers(target, input);
        break;
    case OP_TAMPER:
        tamper_schedule(target, *input);
        break;
    case OP_CALL:
        call_method(call, input);
        break;
    case OP_SEND:
        if (call->link && !call->finished)
            tamper_forge(call->link, call->method->request, input);
        break;
    case OP_COPY:
        consolidate_into_restore(call);
        break;
    case OP_FINISH:
        finish(call);
        break;
    case OP_HANG_UP:
        hang_up(call);
        break;
    case OP_WAIT:
        harness.now_ms += UINT64_C(100) << target % 12;
        break;
    case OP_DRAIN:
        harness_drain(target);
        break;
    case OP_KILL:
        harness_kill(target);
        break;
    case OP_DAMAGE:
        memory_store_damage(target);
        break;
    default:
        break;
    }
}

/* Asks for the status and the listings. The links of tamper.c check the answers. */
static void check_listings(void)
{
    static const struct rpc_method *const methods[] = {&METHOD_GET_STATUS, &METHOD_LIST_TENSORS,
                                                       &METHOD_LIST_CHECKPOINTS};
    for (size_t i = 0; i < COUNT(methods); i++) {
        dial(&calls[i], methods[i], 0);
        tamper_forge(calls[i].link, methods[i]->request, &(struct input){(const uint8_t *)"", 0});
    }
    harness_settle();
    ensure(calls[0].link->waiting);
}

static void check_new_job_trains(void)
{
    for (size_t i = 0; i < CALLS; i++)
        hang_up(&calls[i]);
    for (int i = 0; i < 2; i++) {
        harness.now_ms += 100;
        harness_settle();
    }
    harness_skip_ids();
    trainers_join(NEW_JOB_TRAINER, "new", 0, 0);
    harness_settle();
    trainers_command(NEW_JOB_TRAINER, COMMAND_STEP, 0);
    harness_settle();
    const struct trainer *trainer = trainers_core(NEW_JOB_TRAINER);
    const struct status *failure = trainer_failure(trainer);
    ensure(failure ? failure->code == CODE_EXHAUSTED : trainer_result(trainer)->step_count == 1);
}

void target_run(struct input input)
{
    uint8_t options = input_byte(&input);
    bool draining = false;
    harness_begin(options);
    for (int ops = 0; ops < MAX_OPS && input.size > 0; ops++) {
        struct input bytes = input_take(&input, OP_BYTES);
        uint8_t kind = input_byte(&bytes);
        enum cluster_op op = (enum cluster_op)(kind % 16 % OP_KINDS);
        draining |= op == OP_DRAIN;
        perform(op, input_byte(&bytes), &bytes);
        if (!(kind & NO_SETTLE))
            harness_settle();
        for (int polls = kind & NO_SETTLE ? kind / 16 % 8 : 0; polls > 0; polls--)
            harness_poll();
    }
    harness_settle();
    bool trusted = tamper_stop();
    check_listings();
    /* The lead and the shards trust one another, so a false message between them may stop all
     * training. So may a shard that is draining. */
    if (trusted && !draining && options & CHECK_NEW_JOB)
        check_new_job_trains();
    for (size_t i = 0; i < CALLS; i++)
        hang_up(&calls[i]);
    harness_end();
}

/* ---- Making inputs */

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static void draw_op(uint8_t *op, unsigned *seed)
{
    for (size_t i = 0; i < OP_BYTES; i++)
        op[i] = (uint8_t)rand_r(seed);
    op[0] = (uint8_t)(rand_r(seed) % 2 ? OP_TAMPER : rand_r(seed) % OP_KINDS);
    if (rand_r(seed) % 4 == 0)
        op[0] |= (uint8_t)(NO_SETTLE | (rand_r(seed) & 0x70));
}

/* Mutates whole operations. libFuzzer's own insertions and deletions of bytes would turn all the
 * operations after them into nonsense. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    uint8_t(*ops)[OP_BYTES] = (void *)(data + 1);
    size_t count = size ? (size - 1) / OP_BYTES : 0;
    size_t at = count ? (size_t)rand_r(&seed) % count : 0;
    int how = rand_r(&seed) % 16;
    if (count > 0 && how == 0) {
        data[0] = (uint8_t)rand_r(&seed);
    } else if (count > 0 && how < 3) {
        count--;
        memmove(ops + at, ops + at + 1, (count - at) * OP_BYTES);
    } else if (count > 0 && how < 8) {
        ops[at][1 + rand_r(&seed) % (1 + rand_r(&seed) % (OP_BYTES - 1))] = (uint8_t)rand_r(&seed);
    } else if (count < MAX_OPS && 1 + (count + 1) * OP_BYTES <= max_size) {
        size_t to = (size_t)rand_r(&seed) % (count + 1);
        memmove(ops + to + 1, ops + to, (count - to) * OP_BYTES);
        count++;
        if (how < 10 && count > 1)
            memmove(ops[to], ops[at], OP_BYTES);
        else
            draw_op(ops[to], &seed);
    }
    return 1 + count * OP_BYTES;
}

#define BOTH(command, variant)                    \
    {                                             \
        OP_COMMAND, 3, COMMAND_##command, variant \
    }

/* Each seed joins two trainers, makes a step, and then runs one scenario. */
static void add_seed(const uint8_t (*scenario)[OP_BYTES])
{
    static const uint8_t joins[] = {1 | 4 | 8 | 16, 1, 1 | 4 | 8, 1 | 4 | 32 | 64};
    static size_t count;
    uint8_t ops[2 + SCENARIO_OPS][OP_BYTES] = {{OP_JOIN, 3, joins[count % COUNT(joins)]},
                                               BOTH(STEP, 0)};
    size_t length = 2;
    for (; length < COUNT(ops) && scenario[length - 2][0] != OP_JOIN; length++)
        memcpy(ops[length], scenario[length - 2], OP_BYTES);
    uint8_t options = count % 5 ? 0 : CHECK_NEW_JOB;
    seed_add(&options, 1, ops, length * OP_BYTES);
    count++;
}

void target_prepare(void)
{
    static const uint8_t scenarios[][SCENARIO_OPS][OP_BYTES] = {
        {BOTH(CLIP, 0), BOTH(STEP, 0), BOTH(STEP, 255)},
        {BOTH(STEP, 0), BOTH(OFFER, 0), BOTH(STEP, 0), BOTH(STEP, 255)},
        {BOTH(OFFER, 0), BOTH(DISCARD, 0), BOTH(OFFER, 1), BOTH(CLIP, 0)},
        {BOTH(ASSIGN, 0), BOTH(LOAD, 0)},
        {BOTH(STEP, 1), BOTH(SAVE, 0), {OP_KILL, 1}, BOTH(READ, 6)},
        {BOTH(LOAD, 1 | 2 | 64), BOTH(STEP, 1 | 32), BOTH(REDUCE, 0), BOTH(STEP, 1 | 8)},
        {BOTH(STEP, 1), {OP_COMMAND | NO_SETTLE, 1, COMMAND_READ, 6}, BOTH(STEP, 1 | 16)},
        {BOTH(STEP, 1), {OP_COPY}, {OP_FINISH}, BOTH(STEP, 1)},
        {BOTH(SCALE, 2 | 4 | 8), BOTH(CLIP, 0), BOTH(ASSIGN, 4 | 16), BOTH(STEP, 0)},
        {BOTH(REDUCE, 0), BOTH(REDUCE, 4 | 16), {OP_COMMAND, 1, COMMAND_CLIP, 64}, BOTH(STEP, 0)},
        {BOTH(COMPARE, 2),
         {OP_COMMAND, 1, COMMAND_STORE, 128},
         {OP_COMMAND, 2, COMMAND_COMPARE, 4},
         BOTH(STEP, 0)},
        {BOTH(STORE, 1 | 2), BOTH(SAVE, 0), {OP_COMMAND, 2, COMMAND_LEAVE}, BOTH(STORE, 4 | 8)},
        {{OP_COMMAND, 1, COMMAND_SIT_OUT}, BOTH(STEP, 0), BOTH(LEAVE, 0)},
        {{OP_COMMAND | NO_SETTLE, 1, COMMAND_READ, 1},
         BOTH(STEP, 0),
         {OP_COMMAND, 1, COMMAND_READ, 4}},
        {BOTH(PROGRESS, 0), BOTH(SAVE, 0), {OP_KILL, 1}, BOTH(STEP, 0)},
        {{OP_DRAIN, 0}, {OP_WAIT, 0}, BOTH(STEP, 0)},
        {BOTH(DIE, 0), {OP_WAIT, 5}, {OP_COPY}, {OP_FINISH}},
        {BOTH(CLIP, 1), BOTH(DISCARD, 0), {OP_COMMAND, 1, COMMAND_FREEZE}, {OP_WAIT, 4}},
        {BOTH(SAVE, 0), {OP_KILL, 0}, {OP_WAIT, 0}, BOTH(STEP, 0)},
        {BOTH(SAVE, 0), {OP_DAMAGE, 2}, {OP_KILL, 1}, BOTH(STEP, 0)},
        {BOTH(SAVE, 0), {OP_DAMAGE, 0}, {OP_KILL, 1}, BOTH(STEP, 0)},
        {BOTH(CLIP, 0), BOTH(WEIGH, 0), BOTH(STEP, 0), BOTH(WEIGH, 2), BOTH(STEP, 0)},
        {BOTH(SAMPLE, 0),
         BOTH(SIT_OUT, 0),
         BOTH(SAMPLE, 3 | 4),
         BOTH(STEP, 0),
         BOTH(READ, 0),
         BOTH(LOAD, 0),
         BOTH(SAVE, 0),
         {OP_KILL, 1}},
        {BOTH(SAMPLE, 0),
         BOTH(WEIGH, 1),
         BOTH(STEP, 0),
         BOTH(SAMPLE, 2 | 4),
         BOTH(REDUCE, 0),
         BOTH(STEP, 0),
         {OP_COPY},
         {OP_FINISH}},
    };
    for (size_t i = 0; i < COUNT(scenarios); i++)
        add_seed(scenarios[i]);
    /* These edits set a request's first field to "job", and its second to "wide" or to 1. */
    for (size_t method = 0; method <= LEAD_METHODS; method++)
        add_seed((const uint8_t[SCENARIO_OPS][OP_BYTES]){
            BOTH(SAVE, 0), {OP_CALL, 0, (uint8_t)method, 2, 0, 1, 1, 3, 1}, BOTH(STEP, 0)});
}
