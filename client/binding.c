#include "client/binding.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/handle.h"
#include "common/base/system.h"
#include "common/shm/private_view.h"

bool stepwellpy_is_member(stepwell_trainer *trainer)
{
    struct status ignored;
    return check_handle(trainer, &ignored) && core_of(trainer) &&
           !trainer_failure(core_of(trainer));
}

stepwell_code stepwellpy_compare(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                 uint32_t topic, const void *value, size_t bytes,
                                 const char *objection, stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    Wire__ComparedValue claim = WIRE__COMPARED_VALUE__INIT;
    claim.topic = topic;
    claim.value = (ProtobufCBinaryData){bytes, (uint8_t *)value};
    claim.objection = objection ? objection : "";
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_compare(core_of(trainer), &ours, &claim, system_now_ms(), &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwellpy_get_comparison(stepwell_trainer *trainer,
                                        struct binding_comparison *comparison,
                                        stepwell_status *status)
{
    struct status result;
    if (!check_member(trainer, &result))
        return conclude(false, &result, status);
    const Wire__Comparison *answered = trainer_comparison(core_of(trainer));
    if (!answered)
        return answer(STEPWELL_INVALID, "no comparison has been answered; make one first", status);
    *comparison = (struct binding_comparison){
        .value_count = (uint32_t)answered->n_values,
        .rank_count = (uint32_t)answered->n_ranks,
        .silent_rank = answered->n_silent_ranks > 0 ? (int32_t)answered->silent_ranks[0] : -1};
    for (size_t i = 0; i < answered->n_values; i++) {
        const Wire__Comparison__Value *value = answered->values[i];
        comparison->values[i].rank = value->rank;
        comparison->values[i].value = (struct byte_range){value->value.data, value->value.len};
    }
    for (size_t i = 0; i < answered->n_ranks; i++)
        comparison->counts |= answered->ranks[i] == trainer->config.rank;
    return answer(STEPWELL_OK, "", status);
}

stepwell_code stepwellpy_store(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                               const bool *dropped, uint64_t digest, bool unanimous,
                               stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    struct store_request request = {digest, unanimous, dropped};
    bool began = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
                 trainer_store(core_of(trainer), &ours, &request, system_now_ms(), &result);
    return run(trainer, began, &result, status);
}

stepwell_code stepwellpy_scale_gradients(stepwell_trainer *trainer, const stepwell_arrays *arrays,
                                         double factor, stepwell_status *status)
{
    struct status result;
    struct arrays ours;
    bool ok = check_member(trainer, &result) && read_arrays(arrays, &ours, &result) &&
              trainer_scale(core_of(trainer), &ours, factor, &result);
    return conclude(ok, &result, status);
}

stepwell_code stepwellpy_checksums(stepwell_trainer *trainer, const struct byte_range *ranges,
                                   size_t count, void *stream, uint64_t *checksums,
                                   stepwell_status *status)
{
    struct status result;
    if (!check_member(trainer, &result))
        return conclude(false, &result, status);
    struct device *device = driver_device(trainer->driver);
    for (size_t i = 0; device->ops->reaches && i < count; i++)
        if (ranges[i].bytes > 0 && !device->ops->reaches(device, ranges[i].data, ranges[i].bytes))
            return answer(STEPWELL_INVALID,
                          "a tensor does not lie in the memory of the trainer's device; keep the "
                          "whole model there",
                          status);
    device_borrow(device, stream);
    bool ok = device_checksums(device, ranges, count, checksums, &result);
    device_give_back(device);
    return conclude(ok, &result, status);
}

ptrdiff_t stepwellpy_map_private_view(stepwell_memory *memory)
{
    struct shm *shm = (struct shm *)memory;
    if (!shm || !private_view_map(shm))
        return 0;
    return (ptrdiff_t)((uintptr_t)shm->private_view - (uintptr_t)shm->base);
}

void stepwellpy_find_written(const struct byte_range *ranges, size_t count, bool *written)
{
    private_view_find_written(ranges, count, written);
}

void stepwellpy_revert(const void *data, uint64_t bytes)
{
    private_view_revert((struct byte_range){data, bytes});
}

static void exit_with_failure(int exit_status, void *owner)
{
    if (exit_status == EXIT_SUCCESS && *(const pid_t *)owner == getpid()) {
        fflush(NULL);
        _exit(EXIT_FAILURE);
    }
}

void stepwellpy_fail_at_exit(void)
{
    static pid_t owner;
    owner = getpid();
    on_exit(exit_with_failure, &owner);
}
