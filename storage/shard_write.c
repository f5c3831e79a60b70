/* Writes one shard's file of a checkpoint, from spans as they come. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/checksum.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "storage/entries.h"
#include "storage/finite.h"
#include "storage/safetensors.h"
#include "storage/storage_request.h"

enum {
    /* Training gets nine tenths of a core that the two share, and the save still gets on. */
    NICENESS = 10,
    /* Summed and then copied while it is still in the cache. */
    PIECE_BYTES = 128 << 10,
};

struct writer {
    struct storage_request *request;
    struct stream *stream;
    struct span_iter spans;
    struct span_iter entries;
    size_t entry_written; /* bytes of the entry in hand */
    XXH3_state_t *hash;
    Wire__Receipt receipt;
};

/* An entry's name cannot clash with another's, or with "__metadata__", whatever the tensor's is. */
static bool make_header(const struct writer *writer, struct safetensors_header *header,
                        size_t *entries, struct status *status)
{
    const Wire__Record *record = writer->request->order->record;
    const struct rule *rule = rule_find(record->rule, status);
    if (!rule)
        return false;
    safetensors_begin(header, (const char *[]){"format", "pt", NULL});
    *entries = 0;
    for (struct span_iter iter = writer->entries; !span_iter_is_over(&iter);
         entry_skip(&iter), ++*entries) {
        const struct span *next = &iter.next;
        char name[MAX_TENSOR_NAME_BYTES + 64];
        text_format(name, sizeof name, "%s/%s/%" PRIu64,
                    next->array ? rule->moments[next->array - 1] : "weights",
                    record->tensors[next->tensor]->name, next->first);
        safetensors_add(header, name, span_iter_dtype(&iter, DTYPE_F32),
                        (uint64_t[]){entry_elements(&iter)}, 1);
    }
    return safetensors_end(header, status);
}

static bool start_file(struct writer *writer, const struct safetensors_header *header,
                       size_t entries, struct status *status)
{
    const Wire__StorageRequest *order = writer->request->order;
    const struct blob_store *blobs = &writer->request->blobs;
    Wire__Receipt *receipt = &writer->receipt;
    receipt->bytes = header->size + header->data_bytes;
    receipt->checksums = calloc(1 + entries, sizeof *receipt->checksums);
    writer->hash = XXH3_createState();
    if (!receipt->checksums || !writer->hash)
        return fail_memory(status);
    XXH3_64bits_reset(writer->hash);
    receipt->checksums[receipt->n_checksums++] = XXH3_64bits(header->bytes, header->size);
    struct path folder = layout_checkpoint(writer->request->catalog.folder.text,
                                           storage_request_checkpoint(writer->request));
    struct path path = layout_join(folder.text, layout_shard_file(order->shard).text);
    writer->stream = blob_store_create(blobs, path.text, receipt->bytes, status);
    return writer->stream &&
           blob_store_write(blobs, writer->stream, header->bytes, header->size, status);
}

static bool write_payload(struct writer *writer, const struct payload *payload,
                          struct status *status)
{
    struct payload_reader reader = {.payload = payload};
    for (uint64_t left = payload->bytes; left > 0;) {
        size_t room = entry_bytes(&writer->entries) - writer->entry_written;
        size_t each = dtype_bytes(span_iter_dtype(&writer->entries, DTYPE_F32));
        void *data;
        size_t bytes =
            each *
            payload_borrow(&reader, each, (room < PIECE_BYTES ? room : PIECE_BYTES) / each, &data);
        uint64_t split; /* an element that lies in two parts of the payload */
        if (bytes == 0) {
            bytes = each;
            data = &split;
            payload_copy(&reader, data, bytes);
        }
        writer->receipt.nonfinite |=
            holds_nonfinite(writer->request->order->record, &writer->entries, data, bytes);
        XXH3_64bits_update(writer->hash, data, bytes);
        if (!blob_store_write(&writer->request->blobs, writer->stream, data, bytes, status))
            return false;
        left -= bytes;
        writer->entry_written += bytes;
        if (bytes < room)
            continue;
        writer->receipt.checksums[writer->receipt.n_checksums++] = XXH3_64bits_digest(writer->hash);
        XXH3_64bits_reset(writer->hash);
        writer->entry_written = 0;
        entry_skip(&writer->entries);
    }
    return true;
}

static bool write_spans(struct writer *writer, struct status *status)
{
    while (!span_iter_is_over(&writer->spans)) {
        struct message *message = storage_request_receive(writer->request, status);
        uint64_t count = message ? span_iter_check(&writer->spans, message, DTYPE_F32, status) : 0;
        bool ok = count > 0 && write_payload(writer, &message->payload, status);
        message_free(message);
        if (!ok)
            return false;
        span_iter_advance(&writer->spans, count);
    }
    return true;
}

bool storage_request_write(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *order = request->order;
    if (!record_check(order->record, status))
        return false;
    if (!order->record->map || order->shard >= order->record->map->shards)
        return fail(status, CODE_INVALID, "the state's map has no shard %u", order->shard);
    /* On Linux this is for the thread alone, and for any rclone that it starts. */
    if (nice(NICENESS) == -1)
        log_line(&request->log, LOG_INFO, "a checkpoint is being written at training's priority");

    struct writer writer = {.request = request, .receipt = WIRE__RECEIPT__INIT};
    writer.spans = writer.entries = entries_of_shard(order->record, order->shard);
    struct safetensors_header header;
    size_t entries;
    if (!make_header(&writer, &header, &entries, status))
        return false;
    bool ok = start_file(&writer, &header, entries, status);
    free(header.bytes);
    ok = ok && write_spans(&writer, status) &&
         blob_store_finish(&request->blobs, writer.stream, writer.receipt.bytes, status) &&
         storage_request_answer(request, &writer.receipt.base, NULL, status);
    blob_store_close(&request->blobs, writer.stream);
    XXH3_freeState(writer.hash);
    free(writer.receipt.checksums);
    return ok;
}
