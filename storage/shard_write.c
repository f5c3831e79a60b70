/* Handles the WRITE request, which writes one shard's file of a checkpoint from spans as they
 * arrive. It answers with a receipt: the file's size and checksums, for the manifest. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/checksum.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "storage/entries.h"
#include "storage/finite.h"
#include "storage/handlers.h"
#include "storage/safetensors.h"

enum {
    /* On a core that they share, training then gets nine tenths, and the save still progresses. */
    NICENESS = 10,
    /* Data is scanned, hashed and copied this much at a time, so that it stays in the CPU cache. */
    BLOCK_BYTES = 128 << 10,
};

struct shard_writer {
    struct storage_request *request;
    struct blob_stream *stream;
    struct span_iter spans;   /* at what the caller must send next */
    struct span_iter entries; /* at the entry that is being written */
    size_t entry_written;     /* how many bytes of that entry have been written */
    XXH3_state_t *hash;       /* of those bytes */
    Wire__Receipt receipt;
};

/* Makes the safetensors header, and counts the entries. An entry is named <array>/<tensor>/<first
 * element>, which cannot clash with another entry or with "__metadata__", whatever the tensor is
 * called. */
static bool make_header(const struct shard_writer *writer, struct safetensors_header *header,
                        size_t *entry_count, struct status *status)
{
    const Wire__Record *record = writer->request->args->record;
    safetensors_begin(header, (const char *[]){"format", "pt", NULL});
    *entry_count = 0;
    for (struct span_iter iter = writer->entries; !span_iter_is_over(&iter); entry_skip(&iter)) {
        const struct span *next = &iter.next;
        char name[MAX_TENSOR_NAME_BYTES + 64];
        text_format(name, sizeof name, "%s/%s/%" PRIu64,
                    array_name(record_rule(record, next->tensor), next->array),
                    record->tensors[next->tensor]->name, next->first);
        safetensors_add(header, name, span_iter_dtype(&iter, DTYPE_F32),
                        (uint64_t[]){entry_elements(&iter)}, 1);
        ++*entry_count;
    }
    return safetensors_end(header, status);
}

/* Starts the receipt, creates the file, and writes its header. */
static bool start_file(struct shard_writer *writer, const struct safetensors_header *header,
                       size_t entry_count, struct status *status)
{
    const Wire__StorageRequest *args = writer->request->args;
    const struct blob_store *blobs = &writer->request->blobs;
    Wire__Receipt *receipt = &writer->receipt;
    receipt->bytes = header->size + header->data_bytes;
    receipt->checksums = calloc(1 + entry_count, sizeof *receipt->checksums);
    writer->hash = XXH3_createState();
    if (!receipt->checksums || !writer->hash)
        return fail_memory(status);
    XXH3_64bits_reset(writer->hash);
    receipt->checksums[receipt->n_checksums++] = XXH3_64bits(header->bytes, header->size);
    struct path folder = layout_checkpoint(writer->request->catalog.folder.text,
                                           storage_request_checkpoint(writer->request));
    struct path path = layout_join(folder.text, layout_shard_file(args->shard).text);
    writer->stream = blob_store_create(blobs, path.text, receipt->bytes, status);
    if (!writer->stream)
        return false;
    return blob_store_write(blobs, writer->stream, header->bytes, header->size, status);
}

/* Writes a span's elements, and adds each completed entry's checksum to the receipt. */
static bool write_payload(struct shard_writer *writer, const struct payload *payload,
                          struct status *status)
{
    Wire__Receipt *receipt = &writer->receipt;
    struct payload_reader reader = {.payload = payload};
    for (uint64_t left = payload->bytes; left > 0;) {
        size_t entry_left = entry_bytes(&writer->entries) - writer->entry_written;
        size_t element_bytes = dtype_bytes(span_iter_dtype(&writer->entries, DTYPE_F32));
        size_t max_elements = (entry_left < BLOCK_BYTES ? entry_left : BLOCK_BYTES) / element_bytes;
        void *data;
        size_t bytes = element_bytes * payload_borrow(&reader, element_bytes, max_elements, &data);
        /* An element that straddles two slices of the payload cannot be borrowed, and is copied. */
        uint64_t straddling;
        if (bytes == 0) {
            bytes = element_bytes;
            data = &straddling;
            payload_copy(&reader, data, bytes);
        }

        receipt->nonfinite |=
            holds_nonfinite(writer->request->args->record, &writer->entries, data, bytes);
        XXH3_64bits_update(writer->hash, data, bytes);
        if (!blob_store_write(&writer->request->blobs, writer->stream, data, bytes, status))
            return false;
        left -= bytes;
        writer->entry_written += bytes;

        if (bytes == entry_left) {
            receipt->checksums[receipt->n_checksums++] = XXH3_64bits_digest(writer->hash);
            XXH3_64bits_reset(writer->hash);
            writer->entry_written = 0;
            entry_skip(&writer->entries);
        }
    }
    return true;
}

/* Receives and writes all of the shard's spans, makes the file durable, and sends the receipt. */
static bool write_spans_and_finish(struct shard_writer *writer, struct status *status)
{
    struct storage_request *request = writer->request;
    while (!span_iter_is_over(&writer->spans)) {
        struct message *message = storage_request_receive(request, status);
        if (!message)
            return false;
        uint64_t count = span_iter_check(&writer->spans, message, DTYPE_F32, status);
        bool ok = count > 0;
        if (ok)
            ok = write_payload(writer, &message->payload, status);
        message_free(message);
        if (!ok)
            return false;
        span_iter_advance(&writer->spans, count);
    }
    if (!blob_store_finish(&request->blobs, writer->stream, writer->receipt.bytes, status))
        return false;
    return storage_request_answer(request, &writer->receipt.base, NULL, status);
}

bool storage_on_write(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *args = request->args;
    if (!record_check(args->record, status))
        return false;
    if (!args->record->map || args->shard >= args->record->map->shards)
        return fail(status, CODE_INVALID, "the state's map has no shard %u", args->shard);
    /* On Linux nice() affects only this thread, and any rclone that the thread starts. */
    if (nice(NICENESS) == -1)
        log_line(&request->log, LOG_INFO, "a checkpoint is being written at training's priority");

    struct shard_writer writer = {.request = request, .receipt = WIRE__RECEIPT__INIT};
    writer.spans = writer.entries = entries_of_shard(args->record, args->shard);
    struct safetensors_header header;
    size_t entry_count;
    if (!make_header(&writer, &header, &entry_count, status))
        return false;
    bool ok = start_file(&writer, &header, entry_count, status);
    free(header.bytes);
    if (ok)
        ok = write_spans_and_finish(&writer, status);
    blob_store_close(&request->blobs, writer.stream);
    XXH3_freeState(writer.hash);
    free(writer.receipt.checksums);
    return ok;
}
