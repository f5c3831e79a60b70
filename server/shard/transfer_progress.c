#include "server/shard/transfer_progress.h"

enum {
    REPORT_EVERY_BYTES = 16 << 20
};

static void send_report(const struct transfer_progress *progress,
                        const struct shard_context *context, Wire__TransferProgress *report)
{
    report->id = progress->id;
    report->bytes = progress->bytes;
    if (context->lead)
        frame_send(context->lead, (struct round_id){0}, &report->base, NULL);
}

void transfer_progress_add(struct transfer_progress *progress, const struct shard_context *context,
                           uint64_t bytes)
{
    progress->bytes += bytes;
    if (progress->bytes - progress->reported_bytes < REPORT_EVERY_BYTES)
        return;
    progress->reported_bytes = progress->bytes;
    Wire__TransferProgress report = WIRE__TRANSFER_PROGRESS__INIT;
    send_report(progress, context, &report);
}

void transfer_progress_finish(const struct transfer_progress *progress,
                              const struct shard_context *context, uint64_t held_bytes,
                              const struct status *failure, Wire__Receipt *receipt)
{
    Wire__Error error;
    Wire__TransferProgress report = WIRE__TRANSFER_PROGRESS__INIT;
    report.finished = true;
    report.held_bytes = held_bytes;
    report.receipt = receipt;
    report.no_copy = progress->no_copy;
    if (failure) {
        error = error_from_status(failure);
        report.error = &error;
    }
    send_report(progress, context, &report);
}
