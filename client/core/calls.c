/* Checks a call's arguments, and begins it. A call that is refused here has changed nothing. */
#include <stdlib.h>
#include <string.h>

#include "client/core/state.h"
#include "common/base/bits.h"
#include "common/model/record.h"

bool tensor_check_pointer(const Wire__Tensor *tensor, struct device *device, const char *what,
                          const void *pointer, struct status *status)
{
    uint64_t bytes = tensor->elements * dtype_bytes((enum dtype)tensor->dtype);
    if (!pointer || bytes == 0 || !device->ops->reaches)
        return true;
    if ((uintptr_t)pointer % dtype_bytes((enum dtype)tensor->dtype) != 0)
        return fail(status, CODE_INVALID,
                    "the %s of '%s' are not aligned to their elements, as a GPU needs; align them",
                    what, tensor->name);
    if (device->ops->reaches(device, pointer, bytes))
        return true;
    return fail(status, CODE_INVALID,
                "the %s of '%s' do not lie in the memory of %s; put every tensor there", what,
                tensor->name, device->description);
}

/* A pointer that the last call gave has been checked already. */
static bool check_pointer(const struct trainer *trainer, size_t index, const char *what,
                          const void *pointer, const void *before, struct status *status)
{
    return pointer == before || tensor_check_pointer(model_of(trainer)->tensors[index],
                                                     trainer->setup.device, what, pointer, status);
}

static bool check_weights(const struct trainer *trainer, const struct arrays *arrays,
                          struct status *status)
{
    const struct model *model = model_of(trainer);
    for (size_t i = 0; i < model->count; i++) {
        if (!arrays->weights[i] && model->tensors[i]->elements > 0 && is_trained(trainer, i))
            return fail(status, CODE_INVALID, "the weights of '%s' are NULL; point to them",
                        model->tensors[i]->name);
        if (!check_pointer(trainer, i, "weights", arrays->weights[i], trainer->exchange.weights[i],
                           status))
            return false;
    }
    return true;
}

static bool check_gradient_list(const struct arrays *arrays, struct status *status)
{
    return arrays->gradients ||
           fail(status, CODE_INVALID, "the list of gradients is NULL; give one for each tensor");
}

/* A clip has pushed the gradients already, so the call that follows cannot bring others. */
static bool check_gradients(const struct trainer *trainer, const struct arrays *arrays,
                            struct status *status)
{
    const struct model *model = model_of(trainer);
    if (!check_gradient_list(arrays, status))
        return false;
    for (size_t i = 0; i < model->count; i++)
        if (is_trained(trainer, i) && !check_pointer(trainer, i, "gradients", arrays->gradients[i],
                                                     trainer->exchange.gradients[i], status))
            return false;
    for (size_t i = 0; trainer->measured && i < model->count; i++)
        if (has_gradient(trainer, arrays->gradients, i) != bits_has(trainer->with_gradients, i))
            return fail(status, CODE_INVALID,
                        "'%s' has gained or lost its gradient since the clip; clip last, just "
                        "before the step",
                        model->tensors[i]->name);
    return true;
}

static void fill_set(uint8_t *set, const bool *flags, size_t count)
{
    memset(set, 0, bits_bytes(count));
    for (size_t i = 0; flags && i < count; i++)
        if (flags[i])
            bits_add(set, i);
}

static void begin(struct trainer *trainer, Wire__Goal goal, const struct arrays *arrays,
                  uint64_t now_ms)
{
    size_t count = model_of(trainer)->count;
    memcpy(trainer->exchange.weights, arrays->weights, count * sizeof(void *));
    if (goal_takes_gradients(goal))
        memcpy(trainer->exchange.gradients, arrays->gradients, count * sizeof(void *));
    trainer->exchange.stream = arrays->stream;
    trainer->overflowed = goal_takes_gradients(goal) && arrays->overflowed;
    trainer->selects = goal_assigns(goal) && arrays->selected;
    if (trainer->selects)
        fill_set(trainer->selected, arrays->selected, count);
    trainer->means = NULL;
    requests_name_call(trainer);
    trainer->phase = trainer->control.roster ? PHASE_RENDEZVOUSING : PHASE_JOINING;
    trainer->goal = goal;
    trainer->joining = false;
    trainer->deadline = deadline_begin(now_ms, trainer->setup.timeout_ms);
    trainer->outcome.declined = trainer->outcome.all_out = false;
    trainer->outcome.refusal.code = CODE_OK;
    trainer->control.waiting_for[0] = '\0';
}

static bool add_clip(struct trainer *trainer, const struct arrays *arrays, double max_norm,
                     double norm_type, struct status *status)
{
    if (!check_gradients(trainer, arrays, status))
        return false;
    struct clip *clip = clips_add(&trainer->clips, max_norm, norm_type, status);
    if (!clip)
        return false;
    size_t count = model_of(trainer)->count;
    memset(trainer->with_gradients, 0, bits_bytes(count));
    for (size_t i = 0; i < count; i++) {
        if (is_trained(trainer, i) && (!arrays->selected || arrays->selected[i]))
            bits_add(clip->tensors, i);
        if (has_gradient(trainer, arrays->gradients, i))
            bits_add(trainer->with_gradients, i);
    }
    trainer->measured = true;
    return true;
}

bool trainer_clip(struct trainer *trainer, const struct arrays *arrays, double max_norm,
                  double norm_type, uint64_t now_ms, struct status *status)
{
    if (!(max_norm >= 0))
        return fail(status, CODE_INVALID, "max_norm is %g; make it 0 or more", max_norm);
    if (!norm_type_check(norm_type, status) || !check_weights(trainer, arrays, status) ||
        !add_clip(trainer, arrays, max_norm, norm_type, status))
        return false;
    begin(trainer, WIRE__GOAL__GOAL_MEASURE, arrays, now_ms);
    return true;
}

bool trainer_scale(struct trainer *trainer, const struct arrays *arrays, double factor,
                   struct status *status)
{
    if (factor < 0 || factor > 1)
        return fail(status, CODE_INVALID, "a clip's factor is %g; make it from 0 to 1", factor);
    return add_clip(trainer, arrays, factor, 0, status);
}

bool trainer_step(struct trainer *trainer, const struct arrays *arrays, uint64_t now_ms,
                  struct status *status)
{
    if (!optimizer_spec_check(trainer->setup.spec, status) ||
        !check_weights(trainer, arrays, status) || !check_gradients(trainer, arrays, status))
        return false;
    begin(trainer, WIRE__GOAL__GOAL_STEP, arrays, now_ms);
    return true;
}

void trainer_discard(struct trainer *trainer)
{
    forget_clips(trainer);
    stepping_take_back(trainer);
}

static bool check_means(const struct trainer *trainer, const struct arrays *arrays,
                        void *const *means, struct status *status)
{
    const struct model *model = model_of(trainer);
    if (!means)
        return fail(status, CODE_INVALID, "the list of means is NULL; give one for each tensor");
    for (size_t i = 0; i < model->count; i++) {
        if (!means[i])
            continue;
        if (model->tensors[i]->buffer)
            return fail(status, CODE_INVALID, "'%s' cannot have a gradient; leave its mean NULL",
                        model->tensors[i]->name);
        if (means[i] == arrays->gradients[i] && model->tensors[i]->elements > 0)
            return fail(status, CODE_INVALID,
                        "the mean of '%s' would overwrite its gradient, which may have to be "
                        "pushed again; give it memory of its own",
                        model->tensors[i]->name);
        if (!check_pointer(trainer, i, "gradients", arrays->gradients[i], NULL, status) ||
            !check_pointer(trainer, i, "means", means[i], NULL, status))
            return false;
    }
    return true;
}

bool trainer_reduce(struct trainer *trainer, const struct arrays *arrays, void **means,
                    uint64_t now_ms, struct status *status)
{
    if (!check_weights(trainer, arrays, status) || !check_gradient_list(arrays, status) ||
        !check_means(trainer, arrays, means, status))
        return false;
    trainer_discard(trainer);
    begin(trainer, WIRE__GOAL__GOAL_REDUCE, arrays, now_ms);
    trainer->means = means;
    trainer->selects = true;
    size_t count = model_of(trainer)->count;
    memset(trainer->selected, 0, bits_bytes(count));
    for (size_t i = 0; i < count; i++)
        if (means[i])
            bits_add(trainer->selected, i);
    /* The next step most likely begins with a reduce too, which would take an early push back. */
    if (trainer->early_push.resume_step < trainer->outcome.step_count + 2)
        trainer->early_push.resume_step = trainer->outcome.step_count + 2;
    return true;
}

bool trainer_compare(struct trainer *trainer, const struct arrays *arrays,
                     const Wire__ComparedValue *claim, uint64_t now_ms, struct status *status)
{
    if (claim->topic == TOPIC_MEAN_RECEIVED || claim->value.len > MAX_COMPARED_BYTES)
        return fail(status, CODE_INVALID,
                    "a comparison needs a topic that is not 0, and a value of at most %u bytes",
                    MAX_COMPARED_BYTES);
    if (!check_weights(trainer, arrays, status))
        return false;
    struct message *copy = message_clone(&claim->base);
    if (!copy)
        return fail_memory(status);
    message_free(trainer->claim);
    trainer->claim = copy;
    /* An early push goes on meanwhile, unless the call takes away a buffer that it needs. */
    for (size_t i = 0; trainer->early_push.begun && i < model_of(trainer)->count; i++)
        if (bits_has(trainer->present, i) && !arrays->weights[i])
            stepping_take_back(trainer);
    begin(trainer, WIRE__GOAL__GOAL_COMPARE, arrays, now_ms);
    return true;
}

bool trainer_store(struct trainer *trainer, const struct arrays *arrays,
                   const struct store_request *request, uint64_t now_ms, struct status *status)
{
    if (!check_weights(trainer, arrays, status))
        return false;
    if (trainer->early_push.begun)
        stepping_take_back(trainer);
    trainer->store.digest = request->digest;
    trainer->store.unanimous = request->unanimous;
    fill_set(trainer->store.dropped.data, request->dropped, model_of(trainer)->count);
    begin(trainer, WIRE__GOAL__GOAL_STORE, arrays, now_ms);
    return true;
}

bool trainer_assign(struct trainer *trainer, const struct arrays *arrays, uint64_t now_ms,
                    struct status *status)
{
    if (!check_weights(trainer, arrays, status))
        return false;
    if (!arrays->selected)
        forget_clips(trainer);
    stepping_take_back(trainer);
    begin(trainer, WIRE__GOAL__GOAL_ASSIGN, arrays, now_ms);
    return true;
}

bool trainer_sit_out(struct trainer *trainer, const struct arrays *arrays, uint64_t now_ms,
                     struct status *status)
{
    if (!check_weights(trainer, arrays, status))
        return false;
    trainer_discard(trainer);
    begin(trainer, WIRE__GOAL__GOAL_SIT_OUT, arrays, now_ms);
    return true;
}

bool trainer_load(struct trainer *trainer, const struct arrays *arrays,
                  const struct state_buffers *state_buffers, uint64_t now_ms, struct status *status)
{
    if (!check_weights(trainer, arrays, status) ||
        !state_upload_make(&trainer->upload, state_buffers, model_of(trainer),
                           trainer->setup.spec->rule, status))
        return false;
    trainer_discard(trainer);
    begin(trainer, WIRE__GOAL__GOAL_LOAD, arrays, now_ms);
    return true;
}

bool trainer_set_progress(struct trainer *trainer, const Wire__Progress *progress,
                          struct status *status)
{
    if (!progress_check(progress, status))
        return false;
    Wire__Progress dated = *progress;
    dated.step = trainer->outcome.step_count;
    struct message *copy = message_clone(&dated.base);
    if (!copy)
        return fail_memory(status);
    message_free(trainer->progress);
    trainer->progress = copy;
    frame_send(trainer->control.link, trainer->control.open, copy->body, NULL);
    return true;
}

const Wire__Progress *trainer_progress(const struct trainer *trainer)
{
    if (trainer->progress)
        return (const Wire__Progress *)trainer->progress->body;
    return trainer->join_response ? message_frame(trainer->join_response)->join_response->progress
                                  : NULL;
}

const Wire__Progress *trainer_fresh_progress(const struct trainer *trainer)
{
    const Wire__Progress *progress = trainer->progress ? trainer_progress(trainer) : NULL;
    return progress && progress->step == trainer->outcome.step_count ? progress : NULL;
}

struct trainer *trainer_join(const struct trainer_setup *setup, const struct arrays *arrays,
                             uint64_t now_ms, struct status *status)
{
    struct trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer) {
        status_set_memory(status);
        return NULL;
    }
    trainer->setup = *setup;
    if (!model_check(model_of(trainer), status) || !optimizer_spec_check(setup->spec, status) ||
        !joining_equip(trainer, status) || !check_weights(trainer, arrays, status)) {
        trainer_free(trainer);
        return NULL;
    }
    begin(trainer, WIRE__GOAL__GOAL_ASSIGN, arrays, now_ms);
    trainer->selects = false;
    trainer->joining = true;
    joining_begin(trainer);
    return trainer;
}

struct shm *trainer_share_weights(struct trainer *trainer, void **weights)
{
    const struct model *model = model_of(trainer);
    const struct region *region =
        trainer->setup.device->host_memory ? trainer->exchange.regions[false] : NULL;
    for (uint32_t i = 0; i < model->count; i++) {
        enum dtype dtype = (enum dtype)model->tensors[i]->dtype;
        bool fits =
            region && tensor_dtype(model->tensors[i], trainer->exchange.dtypes.weight) == dtype;
        weights[i] =
            fits ? region_range(region, REGION_WEIGHTS, &(struct tensor_range){.tensor = i}, dtype)
                       .data
                 : NULL;
    }
    if (!region)
        return NULL;
    shm_acquire(region_shm(region));
    return region_shm(region);
}
