/* Checks an errand's order, and runs it. */
#include "storage/errand.h"

#include "common/limits.h"

static bool check(struct errand *errand, struct status *status)
{
    return store_check(&errand->store, status);
}

bool errand_run(struct errand *errand, struct status *status)
{
    static const struct {
        bool (*run)(struct errand *errand, struct status *status);
        bool needs_job;
        bool needs_catalog;
        bool needs_name; /* that BEGIN has claimed */
    } kinds[] = {
        [WIRE__ERRAND__KIND__KIND_BEGIN] = {errand_begin, true, true, false},
        [WIRE__ERRAND__KIND__KIND_WRITE] = {errand_write, true, false, true},
        [WIRE__ERRAND__KIND__KIND_COMMIT] = {errand_commit, true, true, true},
        [WIRE__ERRAND__KIND__KIND_ABANDON] = {errand_abandon, true, true, true},
        [WIRE__ERRAND__KIND__KIND_OPEN] = {errand_open, true, true, false},
        [WIRE__ERRAND__KIND__KIND_READ] = {errand_read, true, true, false},
        [WIRE__ERRAND__KIND__KIND_LIST] = {errand_list, false, false, false},
        [WIRE__ERRAND__KIND__KIND_VERIFY] = {errand_list, false, false, false},
        [WIRE__ERRAND__KIND__KIND_RETIRE] = {errand_retire, true, true, false},
        [WIRE__ERRAND__KIND__KIND_DELETE] = {errand_delete, true, true, false},
        [WIRE__ERRAND__KIND__KIND_CHECK] = {check, false, false, false},
        [WIRE__ERRAND__KIND__KIND_PROBE] = {errand_probe, false, false, false},
        [WIRE__ERRAND__KIND__KIND_IDENTIFY] = {errand_identify, false, false, false},
    };
    const Wire__Errand *order = errand->order;
    size_t kind = (size_t)order->kind;
    if (kind >= sizeof kinds / sizeof *kinds || !kinds[kind].run)
        return fail(status, CODE_INVALID, "an Errand has the unknown kind %zu", kind);
    if (kinds[kind].needs_name &&
        (order->checkpoint == 0 || order->checkpoint > MAX_CHECKPOINT_ID || order->writer == 0))
        return fail(status, CODE_INVALID,
                    "an Errand that writes needs the name that BEGIN claimed");
    if ((kinds[kind].needs_job || *order->job) &&
        !name_check("job", order->job, MAX_JOB_NAME_BYTES, status))
        return false;
    errand->catalog = catalog_of(order->job);
    bool ok =
        (!kinds[kind].needs_catalog || catalog_load(&errand->catalog, &errand->store, status)) &&
        kinds[kind].run(errand, status);
    catalog_free(&errand->catalog);
    return ok;
}
