#include "common/share.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/bits.h"

/* Runs twice: to count the pieces and buckets, then to fill their arrays. */
struct cutter {
    struct share *share;
    uint64_t bucket_elements;
    uint64_t room; /* in the last bucket */
};

static void cut_run(struct cutter *cutter, uint32_t tensor, uint64_t first, uint64_t end)
{
    struct share *share = cutter->share;
    while (first < end) {
        if (cutter->room == 0) {
            if (share->buckets)
                share->buckets[share->bucket_count] = share->piece_count;
            share->bucket_count++;
            cutter->room = cutter->bucket_elements;
        }
        uint64_t count = end - first < cutter->room ? end - first : cutter->room;
        if (share->pieces)
            share->pieces[share->piece_count] =
                (struct piece){tensor, (uint32_t)count, first, share->bucket_count - 1};
        share->piece_count++;
        /* A short chunk takes a whole one's room, which bounds the pieces in a bucket. */
        cutter->room -= chunk_round_up(count);
        first += count;
    }
}

static void cut(struct share *share, const Wire__Map *map, uint32_t shard)
{
    struct cutter cutter = {share, map->bucket_elements, 0};
    share->piece_count = 0;
    share->bucket_count = 0;
    Wire__Run *const *run = map->runs;
    for (uint32_t tensor = 0; tensor < share->model->count; tensor++) {
        for (uint64_t first = 0; first < share->model->tensors[tensor]->elements; run++) {
            if ((*run)->shard == shard)
                cut_run(&cutter, tensor, first, first + (*run)->elements);
            first += (*run)->elements;
        }
    }
}

bool share_make(struct share *share, const struct model *model, const Wire__Map *map,
                uint32_t shard, struct status *status)
{
    *share = (struct share){.model = model};
    cut(share, map, shard);
    share->pieces = calloc(share->piece_count + 1, sizeof *share->pieces);
    share->buckets = calloc(share->bucket_count + 1, sizeof *share->buckets);
    if (!share->pieces || !share->buckets)
        return fail_memory(status);
    cut(share, map, shard);
    share->buckets[share->bucket_count] = share->piece_count;
    return true;
}

void share_free(struct share *share)
{
    free(share->pieces);
    free(share->buckets);
    *share = (struct share){0};
}

bool cargo_has(const struct cargo *cargo, const struct piece *piece)
{
    if (cargo->present && !bits_has(cargo->present, piece->tensor))
        return false;
    return !cargo->carried || bits_has(cargo->carried, piece->bucket) ||
           cargo->share->model->tensors[piece->tensor]->buffer;
}

enum dtype cargo_dtype(const struct cargo *cargo, const struct piece *piece)
{
    return tensor_dtype(cargo->share->model->tensors[piece->tensor], cargo->dtype);
}

struct pieces cargo_pieces(const struct cargo *cargo, size_t first, size_t end)
{
    const struct share *share = cargo->share;
    size_t low = cargo->backward ? share->bucket_count - end : first;
    return (struct pieces){&share->pieces[share->buckets[low]],
                           &share->pieces[share->buckets[low + end - first]]};
}

uint64_t cargo_bytes(const struct cargo *cargo, size_t first, size_t end)
{
    struct pieces pieces = cargo_pieces(cargo, first, end);
    uint64_t bytes = 0;
    for (const struct piece *piece = pieces.begin; piece < pieces.end; piece++)
        if (cargo_has(cargo, piece))
            bytes += piece->count * dtype_bytes(cargo_dtype(cargo, piece));
    return bytes;
}

size_t cargo_message_end(const struct cargo *cargo, size_t first, size_t limit)
{
    uint64_t most = cargo->fusion_bytes ? cargo->fusion_bytes : FUSION_BYTES;
    most = most < MAX_FUSION_KIB << 10 ? most : MAX_FUSION_KIB << 10;
    uint64_t bytes = 0;
    ptrdiff_t count = 0;
    for (; first < limit; first++) {
        uint64_t more = cargo_bytes(cargo, first, first + 1);
        struct pieces pieces = cargo_pieces(cargo, first, first + 1);
        count += more ? pieces.end - pieces.begin : 0;
        if (bytes && more && (bytes + more > most || count > MAX_MESSAGE_PIECES))
            break;
        bytes += more;
    }
    return first;
}

bool cargo_check(const struct cargo *cargo, size_t next, uint64_t first, uint64_t count,
                 bool shared, uint64_t payload_bytes, struct status *status)
{
    size_t total = cargo->share->bucket_count;
    if (first != next)
        return fail(status, CODE_INVALID,
                    "bucket %" PRIu64 " is %s: bucket %zu is next; send each once, in order", first,
                    first < next ? "repeated" : "out of order", next);
    if (count == 0 || count > total - next)
        return fail(status, CODE_OUT_OF_RANGE,
                    "%" PRIu64 " buckets from bucket %zu are out of range: the shard has %zu",
                    count, next, total);
    uint64_t expected = shared ? 0 : cargo_bytes(cargo, next, next + count);
    if (payload_bytes != expected)
        return fail(status, CODE_INVALID,
                    "the payload from bucket %zu has %" PRIu64 " bytes, but should have %" PRIu64,
                    next, payload_bytes, expected);
    return true;
}
