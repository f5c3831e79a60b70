/* The functions of stepwell.h and binding.h that divide a data set among a job's trainers. */
#include "client/binding.h"
#include "client/handle.h"

/* Acquires the handle of a member that is idle, or whose pending step has been decided. */
static struct sampler *acquire_sampler(stepwell_trainer *trainer, struct status *status)
{
    if (!acquire_handle(trainer, status))
        return NULL;
    bool is_decided = core_of(trainer) && trainer_has_weights(core_of(trainer), 0);
    if (!is_decided && !acquire_member(trainer, status))
        return NULL;
    return trainer_sampler(core_of(trainer));
}

/* Lets the progress thread go on with whatever acquire_sampler() has interrupted, and returns the
 * call's result. */
static stepwell_code finish_call(stepwell_trainer *trainer, bool ok, const struct status *failure,
                                 stepwell_status *status)
{
    if (trainer_has_quiet_work(core_of(trainer)))
        driver_resume_progress(trainer->driver);
    return ok ? api_succeed(status) : api_fail(failure, status);
}

stepwell_code stepwell_set_sampler(stepwell_trainer *trainer, const stepwell_sampler *sampler,
                                   stepwell_status *status)
{
    struct status failure;
    stepwell_sampler given = {0};
    if (sampler && !read_sized(&given, sizeof given, sampler, FIRST_SAMPLER_SIZE,
                               "stepwell_sampler", &failure))
        return api_fail(&failure, status);
    struct sampler *ours = acquire_sampler(trainer, &failure);
    if (!ours)
        return api_fail(&failure, status);
    Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
    order.length = given.length;
    order.shuffle = given.shuffle;
    order.seed = given.seed;
    bool ok = sampler_set(ours, sampler ? &order : NULL, given.batch_size, &failure);
    return finish_call(trainer, ok, &failure, status);
}

stepwell_code stepwell_draw_batch(stepwell_trainer *trainer, uint64_t last_data_epoch,
                                  uint64_t *indices, size_t *count, stepwell_status *status)
{
    struct status failure;
    if (!indices || !count)
        return api_return(STEPWELL_INVALID, "there is nowhere to put the indices or their count",
                          status);
    struct sampler *sampler = acquire_sampler(trainer, &failure);
    if (!sampler)
        return api_fail(&failure, status);
    bool ok = sampler_draw(sampler, last_data_epoch, indices, count, &failure);
    return finish_call(trainer, ok, &failure, status);
}

stepwell_code stepwell_use_batch(stepwell_trainer *trainer, stepwell_status *status)
{
    struct status failure;
    struct sampler *sampler = acquire_sampler(trainer, &failure);
    if (!sampler)
        return api_fail(&failure, status);
    bool ok = sampler_use(sampler, &failure);
    return finish_call(trainer, ok, &failure, status);
}

stepwell_code stepwell_return_batches(stepwell_trainer *trainer, bool used_too,
                                      stepwell_status *status)
{
    struct status failure;
    struct sampler *sampler = acquire_sampler(trainer, &failure);
    if (!sampler)
        return api_fail(&failure, status);
    sampler_return(sampler, used_too);
    return finish_call(trainer, true, NULL, status);
}

stepwell_code stepwellpy_return_used_batches(stepwell_trainer *trainer, stepwell_status *status)
{
    struct status failure;
    struct sampler *sampler = acquire_sampler(trainer, &failure);
    if (!sampler)
        return api_fail(&failure, status);
    sampler_forget_used(sampler);
    return finish_call(trainer, true, NULL, status);
}
