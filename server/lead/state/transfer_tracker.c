#include "server/lead/state/transfer_tracker.h"

#include "common/base/text.h"
#include "common/model/span_iter.h"
#include "server/lead/job/job.h"

enum {
    STALL_TIMEOUT_MS = 600000
};

void transfer_tracker_begin(struct transfer_tracker *transfer, const struct cluster *cluster,
                            const Wire__Record *record)
{
    struct span_iter iter = span_iter_from_record(record);
    span_iter_start(&iter);
    *transfer = (struct transfer_tracker){.id = cluster_random_id(cluster),
                                          .last_progress_ms = cluster->now_ms,
                                          .total_bytes = span_iter_bytes(iter)};
}

bool transfer_tracker_on_progress(struct transfer_tracker *transfer, const struct cluster *cluster,
                                  uint32_t shard, const Wire__TransferProgress *progress)
{
    if (!transfer->id || progress->id != transfer->id)
        return false;
    transfer->last_progress_ms = cluster->now_ms;
    transfer->bytes[shard] = progress->bytes;
    if (progress->error && transfer->failure.code == CODE_OK)
        status_from_shard(&transfer->failure, shard, progress->error);
    return progress->finished && shard_set_add(&transfer->finished, shard);
}

bool transfer_tracker_check_stall(struct transfer_tracker *transfer, const struct job *job)
{
    const struct cluster *cluster = job->cluster;
    if (partitions_are_applying(job))
        transfer->last_progress_ms = cluster->now_ms;
    if (cluster->now_ms - transfer->last_progress_ms < STALL_TIMEOUT_MS)
        return true;
    char late[WAITING_TEXT_BYTES];
    cluster_name_absent(cluster, &transfer->finished, late, sizeof late);
    return fail(&transfer->failure, CODE_DEADLINE,
                "%s made no progress in %d s; check the storage and the network", late,
                STALL_TIMEOUT_MS / 1000);
}

void transfer_tracker_describe(const struct transfer_tracker *transfer,
                               const struct cluster *cluster, char *text, size_t size)
{
    uint64_t bytes = 0;
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        bytes += transfer->bytes[shard];
    text_append(text, size, ": %s of %s", text_bytes(bytes).text,
                text_bytes(transfer->total_bytes).text);
    if (transfer->finished.count == cluster->setup.shards)
        return;
    char late[WAITING_TEXT_BYTES];
    cluster_name_absent(cluster, &transfer->finished, late, sizeof late);
    text_append(text, size, ", waiting for %s", late);
}
