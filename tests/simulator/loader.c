#include "tests/simulator/loader.h"

#include <inttypes.h>
#include <string.h>

#include "tests/simulator/call_checks.h"

enum {
    MAX_BATCH_SAMPLES = 6,
    MAX_ACCUMULATION = 3,
};

void loader_begin(struct loader *loader, struct process *process, struct trainer *core)
{
    *loader = (struct loader){.process = process, .core = core};
    if (world.scenario.data_length == 0)
        return;
    loader->batch_size = 1 + draw(MAX_BATCH_SAMPLES);
    loader->prefetch = draw(MAX_PREFETCH + 1);
    loader->accumulation = 1 + draw(MAX_ACCUMULATION);
    loader->crosses_epochs = one_in(2);
}

static void set_sampler(struct loader *loader, bool wants_share)
{
    Wire__DataOrder order = samples_order();
    struct status status;
    if (!sampler_set(trainer_sampler(loader->core), wants_share ? &order : NULL, loader->batch_size,
                     &status))
        check_error(loader->process, &status);
    loader->wants_share = wants_share;
}

uint64_t loader_held_samples(const struct loader *loader)
{
    uint64_t samples = loader->used;
    for (size_t i = 0; i < loader->drawn_count; i++)
        samples |= loader->drawn[i];
    return samples;
}

/* Draws one batch, if there is one. A batch does not say which data epoch it is of, so this asks
 * for each in turn. */
static bool draw_batch(struct loader *loader)
{
    struct sampler *sampler = trainer_sampler(loader->core);
    uint64_t end = world.scenario.data_epochs;
    if (!loader->crosses_epochs)
        end = earlier(end, sampler->cursor.wire.data_epoch + 1);
    for (uint64_t data_epoch = 0; data_epoch < end; data_epoch++) {
        uint64_t indices[MAX_BATCH_SAMPLES];
        size_t count;
        struct status status;
        if (!sampler_draw(sampler, data_epoch, indices, &count, &status)) {
            check_error(loader->process, &status);
            return false;
        }
        if (count == 0)
            continue;
        uint64_t batch = 0;
        for (size_t i = 0; i < count; i++)
            if (indices[i] < world.scenario.data_length)
                batch |= sample_bit(data_epoch, indices[i]);
        trace(loader->process->name, "draws the samples 0x%" PRIx64, batch);
        require((size_t)__builtin_popcountll(batch) == count && count <= loader->batch_size &&
                    !(batch & loader_held_samples(loader)),
                "%s drew too many samples, one twice, or one that does not exist",
                loader->process->name);
        loader->drawn[loader->drawn_count++] = batch;
        return true;
    }
    return false;
}

static void prefetch(struct loader *loader)
{
    while (loader->wants_share && loader->drawn_count < loader->prefetch)
        if (!draw_batch(loader))
            return;
}

static bool use_batch(struct loader *loader)
{
    struct status status;
    if (loader->drawn_count == 0 && !draw_batch(loader))
        return false;
    if (!sampler_use(trainer_sampler(loader->core), &status)) {
        check_error(loader->process, &status);
        return false;
    }
    loader->used |= loader->drawn[0];
    loader->drawn_count--;
    memmove(loader->drawn, loader->drawn + 1, loader->drawn_count * sizeof *loader->drawn);
    return true;
}

void loader_run_ahead(struct loader *loader)
{
    prefetch(loader);
    if (loader->wants_share && one_in(3))
        use_batch(loader);
}

/* Does one of the things that a script's loop seldom does: it starts a new pass, which gives back
 * what was drawn, or it changes its batch size. */
static void do_something_unusual(struct loader *loader)
{
    if (one_in(2)) {
        loader->batch_size = 1 + draw(MAX_BATCH_SAMPLES);
        if (one_in(2))
            return;
    }
    sampler_return(trainer_sampler(loader->core), false);
    loader->drawn_count = 0;
    count_event(SEEN_BATCHES_RETURNED);
}

bool loader_use_batches(struct loader *loader)
{
    if (world.scenario.data_length == 0)
        return true;
    if (one_in(4 * world.scenario.unusual_odds))
        do_something_unusual(loader);
    set_sampler(loader, true);
    if (loader->drawn_count > 0)
        count_event(SEEN_PREFETCHED);
    for (uint32_t i = 0; i < loader->accumulation && use_batch(loader); i++)
        prefetch(loader);
    const struct sampler *sampler = trainer_sampler(loader->core);
    return loader->used || sampler->cursor.wire.data_epoch >= world.scenario.data_epochs;
}

void loader_pause(struct loader *loader)
{
    if (world.scenario.data_length == 0 || one_in(3))
        return;
    set_sampler(loader, false);
    loader->drawn_count = 0;
}

void loader_drop_used(struct loader *loader)
{
    if (!loader->used)
        return;
    if (one_in(2)) {
        sampler_forget_used(trainer_sampler(loader->core));
    } else {
        sampler_return(trainer_sampler(loader->core), true);
        loader->drawn_count = 0;
    }
    loader->used = 0;
    count_event(SEEN_BATCHES_RETURNED);
}

void loader_forget(struct loader *loader)
{
    loader->used = 0;
    loader->drawn_count = 0;
}
