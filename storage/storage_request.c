/* Checks an errand's order, and runs it. */
#include "storage/storage_request.h"

#include "common/base/limits.h"

static bool check(struct storage_request *request, struct status *status)
{
    return blob_store_check(&request->blobs, status);
}

bool storage_request_run(struct storage_request *request, struct status *status)
{
    static const struct {
        bool (*run)(struct storage_request *request, struct status *status);
        bool needs_job;
        bool needs_catalog;
        bool needs_name; /* that BEGIN has claimed */
    } kinds[] = {
        [WIRE__STORAGE_REQUEST__KIND__KIND_BEGIN] = {storage_request_begin, true, true, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_WRITE] = {storage_request_write, true, false, true},
        [WIRE__STORAGE_REQUEST__KIND__KIND_COMMIT] = {storage_request_commit, true, true, true},
        [WIRE__STORAGE_REQUEST__KIND__KIND_ABANDON] = {storage_request_abandon, true, true, true},
        [WIRE__STORAGE_REQUEST__KIND__KIND_OPEN] = {storage_request_open, true, true, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_READ] = {storage_request_read, true, true, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_LIST] = {storage_request_list, false, false, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_VERIFY] = {storage_request_list, false, false, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_RETIRE] = {storage_request_retire, true, true, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_DELETE] = {storage_request_delete, true, true, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_CHECK] = {check, false, false, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_PROBE] = {storage_request_probe, false, false, false},
        [WIRE__STORAGE_REQUEST__KIND__KIND_IDENTIFY] = {storage_request_identify, false, false,
                                                        false},
    };
    const Wire__StorageRequest *order = request->order;
    size_t kind = (size_t)order->kind;
    if (kind >= sizeof kinds / sizeof *kinds || !kinds[kind].run)
        return fail(status, CODE_INVALID, "a StorageRequest has the unknown kind %zu", kind);
    if (kinds[kind].needs_name &&
        (order->checkpoint == 0 || order->checkpoint > MAX_CHECKPOINT_ID || order->writer == 0))
        return fail(status, CODE_INVALID,
                    "a StorageRequest that writes needs the name that BEGIN claimed");
    if ((kinds[kind].needs_job || *order->job) &&
        !name_check("job", order->job, MAX_JOB_NAME_BYTES, status))
        return false;
    request->catalog = catalog_of(order->job);
    bool ok =
        (!kinds[kind].needs_catalog || catalog_load(&request->catalog, &request->blobs, status)) &&
        kinds[kind].run(request, status);
    catalog_free(&request->catalog);
    return ok;
}
