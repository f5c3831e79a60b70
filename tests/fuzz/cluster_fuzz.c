/* Sequences of requests against the real lead and shards.
 *
 * An input is a play: a byte for the cluster's setting, and then acts. Real trainers speak most of
 * the lines, so a play gets past the join whatever else it does. It edits their messages and the
 * answers in flight, and forges calls of its own. When it is over, a new job must still train. */
#include <stdlib.h>
#include <string.h>

#include "common/wire/methods.h"
#include "server/lead/lead.h"
#include "stepwell/v1/state.pb-c.h"
#include "tests/fuzz/shelf.h"
#include "tests/fuzz/stage.h"
#include "tests/fuzz/tap.h"

/* An act has ACT_BYTES: one for its kind, one for whom it concerns, and what the comment says. */
enum act {
    ACT_JOIN,   /* a setting */
    ACT_DO,     /* a deed, and its manner */
    ACT_MEDDLE, /* as tap_plan() */
    ACT_CALL,   /* a method, and then as tap_forge() */
    ACT_SAY,    /* as tap_forge() */
    ACT_COPY,   /* nothing: a Consolidate call is fed to a Restore call */
    ACT_FINISH, /* nothing, here and below */
    ACT_HANG_UP,
    ACT_WAIT,
    ACT_RETIRE,
    ACT_KILL,
    ACT_DAMAGE, /* a stored file */
    ACTS,
    /* With this bit, the next act comes after a few turns, rather than when all is quiet. */
    HURRY = 128,
};

enum {
    ACT_BYTES = 12,
    MAX_ACTS = 24,
    SCENE_ACTS = 4,
    WATCHED = 128, /* in the setting: a new job is tried at the end */
    CALLS = 4,
    BYSTANDER = STAGE_ACTORS - 1,
    READ_ONLY = 128, /* in a method's byte */
};

static struct call {
    const struct rpc_method *method;
    struct link *link;
    bool finished; /* it may send no more */
} calls[CALLS];

static void hang_up(struct call *call)
{
    link_close(call->link, NULL);
    call->link = NULL;
}

static void dial(struct call *call, const struct rpc_method *method, uint8_t how)
{
    hang_up(call);
    *call = (struct call){method, stage_dial(NULL, how & 64 ? "s:2" : "s:1", method),
                          !method->streams_requests};
    if (tap_peer(call->link))
        tap_peer(call->link)->read_only = how & READ_ONLY;
}

static void finish(struct call *call)
{
    stage_settle();
    struct link *peer = tap_peer(call->link);
    if (peer && !peer->waiting) {
        peer->finished = true;
        call->finished = true;
    }
}

static void call_method(struct call *call, struct input *input)
{
    uint8_t how = input_byte(input);
    size_t index = how % 64 % (LEAD_METHODS + 1);
    dial(call, index < LEAD_METHODS ? lead_method(index) : &METHOD_EXCHANGE, how);
    tap_forge(call->link, call->method->request, input);
}

static void copy_state(struct call *call)
{
    Wire__ConsolidateRequest request = WIRE__CONSOLIDATE_REQUEST__INIT;
    struct link *source = stage_dial(NULL, "", &METHOD_CONSOLIDATE);
    link_send(source, &request.base, NULL);
    stage_settle();
    dial(call, &METHOD_RESTORE, 0);
    for (; source->waiting; link_skip(source))
        link_send(call->link, source->waiting->body, &source->waiting->payload);
    link_close(source, NULL);
}

static void perform(enum act act, uint8_t whom, struct input *input)
{
    trace("act %d, for %u", act, whom);
    struct call *call = &calls[whom % CALLS];
    uint8_t first = act == ACT_JOIN || act == ACT_DO ? input_byte(input) : 0;
    uint8_t second = act == ACT_DO ? input_byte(input) : 0;
    for (uint32_t rank = 0; rank < BYSTANDER; rank++) {
        if (act == ACT_JOIN && whom >> rank & 1)
            actor_join(rank, whom & 8 ? "other" : "job", whom & 16 ? 0 : rank, first);
        if (act == ACT_DO && whom >> rank & 1)
            actor_do(rank, (enum deed)(first % DEEDS), second);
    }
    if (act == ACT_MEDDLE)
        tap_plan(whom, *input);
    else if (act == ACT_CALL)
        call_method(call, input);
    else if (act == ACT_SAY && call->link && !call->finished)
        tap_forge(call->link, call->method->request, input);
    else if (act == ACT_COPY)
        copy_state(call);
    else if (act == ACT_FINISH)
        finish(call);
    else if (act == ACT_HANG_UP)
        hang_up(call);
    else if (act == ACT_WAIT)
        stage.now_ms += UINT64_C(100) << whom % 12;
    else if (act == ACT_RETIRE)
        stage_retire(whom);
    else if (act == ACT_KILL)
        stage_kill(whom);
    else if (act == ACT_DAMAGE)
        memory_store_damage(whom);
}

/* The tap checks the answers. */
static void look_round(void)
{
    static const struct rpc_method *const methods[] = {&METHOD_GET_STATUS, &METHOD_LIST_TENSORS,
                                                       &METHOD_LIST_CHECKPOINTS};
    for (size_t i = 0; i < COUNT(methods); i++) {
        dial(&calls[i], methods[i], 0);
        tap_forge(calls[i].link, methods[i]->request, &(struct input){(const uint8_t *)"", 0});
    }
    stage_settle();
    ensure(calls[0].link->waiting);
}

static void check_bystander(void)
{
    for (size_t i = 0; i < CALLS; i++)
        hang_up(&calls[i]);
    for (int i = 0; i < 2; i++) {
        stage.now_ms += 100;
        stage_settle();
    }
    stage_outrun_early_pushes();
    actor_join(BYSTANDER, "bystander", 0, 0);
    stage_settle();
    actor_do(BYSTANDER, DEED_STEP, 0);
    stage_settle();
    const struct trainer *trainer = actor_trainer(BYSTANDER);
    const struct status *failure = trainer_failure(trainer);
    ensure(failure ? failure->code == CODE_EXHAUSTED : trainer_outcome(trainer)->step_count == 1);
}

void target_run(struct input input)
{
    uint8_t setting = input_byte(&input);
    bool retiring = false;
    stage_begin(setting);
    for (int acts = 0; acts < MAX_ACTS && input.size > 0; acts++) {
        struct input line = input_take(&input, ACT_BYTES);
        uint8_t kind = input_byte(&line);
        enum act act = (enum act)(kind % 16 % ACTS);
        retiring |= act == ACT_RETIRE;
        perform(act, input_byte(&line), &line);
        if (!(kind & HURRY))
            stage_settle();
        for (int turns = kind & HURRY ? kind / 16 % 8 : 0; turns > 0; turns--)
            stage_turn();
    }
    stage_settle();
    bool trusted = tap_stop();
    look_round();
    /* Shards trust one another, and one that is retiring rightly holds everyone up. */
    if (trusted && !retiring && setting & WATCHED)
        check_bystander();
    for (size_t i = 0; i < CALLS; i++)
        hang_up(&calls[i]);
    stage_end();
}

/* ---- Making plays */

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static void draw_act(uint8_t *act, unsigned *seed)
{
    for (size_t i = 0; i < ACT_BYTES; i++)
        act[i] = (uint8_t)rand_r(seed);
    act[0] = (uint8_t)(rand_r(seed) % 2 ? ACT_MEDDLE : rand_r(seed) % ACTS);
    if (rand_r(seed) % 4 == 0)
        act[0] |= (uint8_t)(HURRY | (rand_r(seed) & 0x70));
}

/* Works on whole acts. libFuzzer's own changes would shift all that follow into nonsense. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    uint8_t(*acts)[ACT_BYTES] = (void *)(data + 1);
    size_t count = size ? (size - 1) / ACT_BYTES : 0;
    size_t at = count ? (size_t)rand_r(&seed) % count : 0;
    int how = rand_r(&seed) % 16;
    if (count > 0 && how == 0) {
        data[0] = (uint8_t)rand_r(&seed);
    } else if (count > 0 && how < 3) {
        memmove(acts + at, acts + at + 1, (--count - at) * ACT_BYTES);
    } else if (count > 0 && how < 8) {
        acts[at][1 + rand_r(&seed) % (1 + rand_r(&seed) % (ACT_BYTES - 1))] =
            (uint8_t)rand_r(&seed);
    } else if (count < MAX_ACTS && 1 + (count + 1) * ACT_BYTES <= max_size) {
        size_t to = (size_t)rand_r(&seed) % (count + 1);
        memmove(acts + to + 1, acts + to, (count++ - to) * ACT_BYTES);
        if (how < 10 && count > 1)
            memmove(acts[to], acts[at], ACT_BYTES);
        else
            draw_act(acts[to], &seed);
    }
    return 1 + count * ACT_BYTES;
}

#define BOTH(deed, manner)             \
    {                                  \
        ACT_DO, 3, DEED_##deed, manner \
    }

/* Each seed joins two trainers, makes a step, and plays one scene. */
static void add_seed(const uint8_t (*scene)[ACT_BYTES])
{
    static const uint8_t joins[] = {1 | 4 | 8 | 16, 1, 1 | 4 | 8, 1 | 4 | 32 | 64};
    static size_t count;
    uint8_t play[2 + SCENE_ACTS][ACT_BYTES] = {{ACT_JOIN, 3, joins[count % COUNT(joins)]},
                                               BOTH(STEP, 0)};
    size_t acts = 2;
    for (; acts < COUNT(play) && scene[acts - 2][0] != ACT_JOIN; acts++)
        memcpy(play[acts], scene[acts - 2], ACT_BYTES);
    seed_add(&(uint8_t){count++ % 5 ? 0 : WATCHED}, 1, play, acts * ACT_BYTES);
}

void target_prepare(void)
{
    static const uint8_t scenes[][SCENE_ACTS][ACT_BYTES] = {
        {BOTH(CLIP, 0), BOTH(STEP, 0), BOTH(STEP, 255)},
        {BOTH(STEP, 0), BOTH(OFFER, 0), BOTH(STEP, 0), BOTH(STEP, 255)},
        {BOTH(OFFER, 0), BOTH(DISCARD, 0), BOTH(OFFER, 1), BOTH(CLIP, 0)},
        {BOTH(ASSIGN, 0), BOTH(LOAD, 0)},
        {BOTH(SCALE, 2 | 4 | 8), BOTH(CLIP, 0), BOTH(ASSIGN, 4 | 16), BOTH(STEP, 0)},
        {BOTH(REDUCE, 0), BOTH(REDUCE, 4 | 16), {ACT_DO, 1, DEED_CLIP, 64}, BOTH(STEP, 0)},
        {BOTH(COMPARE, 2),
         {ACT_DO, 1, DEED_STORE, 128},
         {ACT_DO, 2, DEED_COMPARE, 4},
         BOTH(STEP, 0)},
        {BOTH(STORE, 1 | 2), BOTH(SAVE, 0), {ACT_DO, 2, DEED_LEAVE}, BOTH(STORE, 4 | 8)},
        {{ACT_DO, 1, DEED_SIT_OUT}, BOTH(STEP, 0), BOTH(LEAVE, 0)},
        {{ACT_DO | HURRY, 1, DEED_READ, 1}, BOTH(STEP, 0), {ACT_DO, 1, DEED_READ, 4}},
        {BOTH(PROGRESS, 0), BOTH(SAVE, 0), {ACT_KILL, 1}, BOTH(STEP, 0)},
        {{ACT_RETIRE, 0}, {ACT_WAIT, 0}, BOTH(STEP, 0)},
        {BOTH(DIE, 0), {ACT_WAIT, 5}, {ACT_COPY}, {ACT_FINISH}},
        {BOTH(CLIP, 1), BOTH(DISCARD, 0), {ACT_DO, 1, DEED_FREEZE}, {ACT_WAIT, 4}},
        {BOTH(SAVE, 0), {ACT_KILL, 0}, {ACT_WAIT, 0}, BOTH(STEP, 0)},
        {BOTH(SAVE, 0), {ACT_DAMAGE, 2}, {ACT_KILL, 1}, BOTH(STEP, 0)},
        {BOTH(SAVE, 0), {ACT_DAMAGE, 0}, {ACT_KILL, 1}, BOTH(STEP, 0)},
    };
    for (size_t i = 0; i < COUNT(scenes); i++)
        add_seed(scenes[i]);
    /* These edits set a request's first field to "job", and its second to "wide" or to 1. */
    for (size_t method = 0; method <= LEAD_METHODS; method++)
        add_seed((const uint8_t[SCENE_ACTS][ACT_BYTES]){
            BOTH(SAVE, 0), {ACT_CALL, 0, (uint8_t)method, 2, 0, 1, 1, 3, 1}, BOTH(STEP, 0)});
}
