#include "tests/storage/rig.h"

#include <ftw.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/model/map.h"

/* ---- The sample */

static void add_tensor(struct sample *sample, Wire__Tensor tensor, uint8_t arrays)
{
    struct status status;
    sample->steps[sample->model.count] = arrays > 1 ? 3 + sample->model.count : 0;
    sample->arrays[sample->model.count] = arrays;
    assert_true(model_add(&sample->model, &tensor, &status));
}

#define TENSOR(text, type, ...)                                         \
    (Wire__Tensor)                                                      \
    {                                                                   \
        .name = (text), .dtype = WIRE__DTYPE__DTYPE_##type, __VA_ARGS__ \
    }

void sample_make(struct sample *sample, uint64_t elements, uint32_t shards)
{
    model_free(&sample->model);
    add_tensor(sample, TENSOR("odd", BOOL, .buffer = true, .n_shape = 1, .shape = (uint64_t[]){3}),
               1);
    add_tensor(sample,
               TENSOR("large", BFLOAT16, .n_shape = 1, .shape = &elements, .n_aliases = 1,
                      .aliases = (const char *[]){"tied"}),
               7);
    add_tensor(sample, TENSOR("empty", FLOAT32, .n_shape = 2, .shape = (uint64_t[]){0, 8}), 7);
    add_tensor(sample, TENSOR("__metadata__", FLOAT32, .n_shape = 0), 7);
    add_tensor(sample, TENSOR("unassigned", FLOAT32, .n_shape = 1, .shape = (uint64_t[]){2000}), 0);
    add_tensor(sample, TENSOR("\"é\"\n/\\", FLOAT16, .n_shape = 2, .shape = (uint64_t[]){50, 61}),
               1);
    add_tensor(sample,
               TENSOR("counts", INT64, .buffer = true, .n_shape = 1, .shape = (uint64_t[]){1500}),
               1);
    free(sample->record.map);
    Wire__Record *record = &sample->record;
    wire__record__init(record);
    record->job = "job";
    record->rule = "adamw";
    record->step = 10;
    record->lineage = &sample->lineage.wire;
    record->tensors = sample->model.tensors;
    record->steps = sample->steps;
    record->n_tensors = record->n_steps = SAMPLE_TENSORS;
    record->arrays = (ProtobufCBinaryData){SAMPLE_TENSORS, sample->arrays};
    sample_deal(sample, shards);
}

void sample_deal(struct sample *sample, uint32_t shards)
{
    free(sample->record.map);
    sample->record.map = shards ? map_make(&sample->model, (uint8_t[]){0x0e}, shards) : NULL;
}

static struct counted_buffer *sample_elements(const struct sample *sample,
                                              const struct span_iter *iter, uint64_t count)
{
    size_t each = dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    struct counted_buffer *buffer = counted_buffer_new(count * each + sizeof(uint64_t));
    assert_non_null(buffer);
    uint64_t seed = (sample->record.step * 64 + iter->next.tensor * 8 + iter->next.array) << 40;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t bits = (seed + iter->next.first + i) * UINT64_C(0x9e3779b97f4a7c15);
        bits = (bits ^ bits >> 37) & ~(UINT64_C(1) << 30); /* so that a float32 is finite */
        memcpy(buffer->bytes + i * each, &bits, sizeof bits);
    }
    return buffer;
}

/* ---- The rig */

static void keep_line(void *context, enum log_level level, const char *line)
{
    struct rig *rig = context;
    text_append(rig->log, sizeof rig->log, "%s%s\n", level == LOG_INFO ? "" : "warning: ", line);
}

void rig_open(struct rig *rig, const char *storage)
{
    storage_service_close(rig->service);
    rig->service = storage_service_open(storage, (struct log){keep_line, rig}, &rig->status);
    if (!rig->service)
        fail_msg("%s", rig->status.message);
}

void rig_keep(struct rig *rig, int experiment_best, int trial_best, int trial_latest)
{
    char text[256];
    text_format(text, sizeof text,
                "{type: shared_fs, host_path: %s, storage_path: storage, save_experiment_best: %d, "
                "save_trial_best: %d, save_trial_latest: %d}",
                rig->folder, experiment_best, trial_best, trial_latest);
    file_write("keys.yaml", text);
    rig_open(rig, "keys.yaml");
}

int rig_set_up(void **state)
{
    struct rig *rig = *state = calloc(1, sizeof *rig);
    assert_non_null(rig);
    text_format(rig->folder, sizeof rig->folder, "/tmp/stepwell-test-XXXXXX");
    assert_non_null(mkdtemp(rig->folder));
    assert_int_equal(chdir(rig->folder), 0);
    lineage_begin(&rig->sample.lineage, 1, 1);
    sample_make(&rig->sample, 5000, 2);
    rig_open(rig, "storage");
    return 0;
}

static void drop_answers(struct rig *rig)
{
    while (rig->answer_count > 0)
        message_free(rig->answers[--rig->answer_count]);
}

static int remove_one(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about;
    (void)type;
    (void)place;
    return remove(path);
}

int rig_tear_down(void **state)
{
    struct rig *rig = *state;
    storage_service_close(rig->service);
    drop_answers(rig);
    model_free(&rig->sample.model);
    free(rig->sample.record.map);
    int result = chdir("/") || nftw(rig->folder, remove_one, 8, FTW_DEPTH | FTW_PHYS);
    free(rig);
    return result;
}

/* ---- StorageRequests */

Wire__StorageRequest order_of(Wire__StorageRequest__Kind kind, const char *job, uint64_t id)
{
    Wire__StorageRequest order = WIRE__STORAGE_REQUEST__INIT;
    order.kind = kind;
    order.job = job;
    order.checkpoint = id;
    order.writer = 1;
    return order;
}

struct link *rig_start(struct rig *rig, const Wire__StorageRequest *order)
{
    struct link *link = storage_service_call(rig->service);
    assert_non_null(link);
    frame_send(link, (struct round_id){0}, &order->base, NULL);
    return link;
}

/* A caller that sleeps once the archive is idle must never be left waiting. */
void rig_poll(struct rig *rig)
{
    assert_true(storage_service_is_busy(rig->service));
    if (!storage_service_poll(rig->service))
        poll(NULL, 0, 1);
}

void rig_settle(struct rig *rig)
{
    while (storage_service_is_busy(rig->service))
        rig_poll(rig);
}

enum code rig_finish(struct rig *rig, struct link *link)
{
    drop_answers(rig);
    for (; !link->ended; rig_poll(rig)) {
        while (link->waiting) {
            assert_in_range(rig->answer_count, 0, RIG_MAX_ANSWERS - 1);
            rig->answers[rig->answer_count++] = link_take(link);
        }
    }
    assert_null(link->waiting);
    rig->status = link->status;
    link_close(link, NULL);
    return rig->status.code;
}

enum code rig_run(struct rig *rig, Wire__StorageRequest__Kind kind, const char *job, uint64_t id)
{
    Wire__StorageRequest order = order_of(kind, job, id);
    order.writer = rig->sample.lineage.wire.writer;
    order.step = rig->sample.record.step;
    return rig_finish(rig, rig_start(rig, &order));
}

const Wire__Checkpoint *rig_checkpoint(const struct rig *rig, size_t index)
{
    assert_true(index < rig->answer_count);
    const Wire__Frame *frame = message_frame(rig->answers[index]);
    assert_int_equal(frame->body_case, WIRE__FRAME__BODY_CHECKPOINT);
    return frame->checkpoint;
}

/* In two pieces, which may split an element, as the network's do. */
void rig_send_span(struct rig *rig, struct link *link, struct span_iter *iter, uint64_t most)
{
    uint64_t count = iter->next.count < most ? iter->next.count : most;
    size_t bytes = count * dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    struct counted_buffer *buffer = sample_elements(&rig->sample, iter, count);
    struct iovec parts[] = {{buffer->bytes, bytes / 3},
                            {buffer->bytes + bytes / 3, bytes - bytes / 3}};
    span_iter_send(iter, link, &(struct payload){parts, 2, bytes, &buffer->refcount});
    refcount_release(&buffer->refcount);
    span_iter_advance(iter, count);
}

static struct link *start_iter(struct rig *rig, Wire__StorageRequest order, uint32_t shard,
                               struct span_iter *iter)
{
    order.record = &rig->sample.record;
    order.shard = shard;
    order.writer = rig->sample.lineage.wire.writer;
    *iter = iter_of(order.record);
    iter->one_shard = true;
    iter->shard = shard;
    span_iter_start(iter);
    return rig_start(rig, &order);
}

struct link *rig_start_write(struct rig *rig, const char *job, uint64_t id, uint32_t shard,
                             struct span_iter *iter)
{
    return start_iter(rig, order_of(KIND(WRITE), job, id), shard, iter);
}

enum code rig_write(struct rig *rig, const char *job, uint64_t id, uint32_t shard)
{
    struct span_iter iter;
    struct link *link = rig_start_write(rig, job, id, shard, &iter);
    for (uint64_t turn = 0; !span_iter_is_over(&iter) && !link->ended;) {
        if (link_has_room(link))
            rig_send_span(rig, link, &iter, 1 + turn++ * 99991 % 300007);
        else
            rig_poll(rig);
    }
    return rig_finish(rig, link);
}

enum code rig_write_and_commit(struct rig *rig, const char *job, uint64_t id)
{
    struct message *written[RIG_MAX_ANSWERS];
    Wire__Receipt *receipts[RIG_MAX_ANSWERS];
    Wire__StorageRequest order = order_of(KIND(COMMIT), job, id);
    order.record = &rig->sample.record;
    order.receipts = receipts;
    order.writer = rig->sample.lineage.wire.writer;
    for (uint32_t shard = 0; shard < order.record->map->shards; shard++) {
        if (rig_write(rig, job, id, shard) != CODE_OK)
            break;
        written[shard] = rig->answers[--rig->answer_count];
        receipts[order.n_receipts++] = message_frame(written[shard])->receipt;
    }
    if (rig->status.code == CODE_OK)
        rig_finish(rig, rig_start(rig, &order));
    for (size_t shard = 0; shard < order.n_receipts; shard++)
        message_free(written[shard]);
    return rig->status.code;
}

uint64_t rig_begin(struct rig *rig, const char *job, uint64_t after)
{
    if (rig_run(rig, KIND(BEGIN), job, after))
        fail_msg("%s", rig->status.message);
    return rig_checkpoint(rig, 0)->id;
}

uint64_t rig_save(struct rig *rig, const char *job)
{
    uint64_t id = rig_begin(rig, job, 0);
    if (rig_write_and_commit(rig, job, id))
        fail_msg("%s", rig->status.message);
    lineage_set_parent(&rig->sample.lineage, id, rig->sample.lineage.wire.writer);
    return id;
}

void rig_start_history(struct rig *rig)
{
    uint64_t writer = rig->sample.lineage.wire.writer + 1;
    lineage_begin(&rig->sample.lineage, writer, writer);
}

void rig_resume(struct rig *rig, const char *job, uint64_t id)
{
    uint64_t writer = rig->sample.lineage.wire.writer + 1;
    if (rig_run(rig, KIND(OPEN), job, id))
        fail_msg("%s", rig->status.message);
    const Wire__Record *record = message_frame(rig->answers[rig->answer_count - 1])->record;
    lineage_copy(&rig->sample.lineage, record->lineage);
    rig->sample.lineage.wire.writer = writer;
    rig->sample.record.step = record->step;
}

bool rig_probe(struct rig *rig, uint64_t *storage_id)
{
    return storage_service_probe(rig->service, KIND(PROBE), storage_id, &rig->status);
}

static void check_span(struct rig *rig, struct span_iter *iter, const struct message *message)
{
    uint64_t count = span_iter_check(iter, message, DTYPE_F32, &rig->status);
    assert_in_range(count, 1, span_iter_portion(iter));
    struct counted_buffer *expected = sample_elements(&rig->sample, iter, count);
    size_t offset = 0;
    for (const struct iovec *part = message->payload.parts; offset < message->payload.bytes;
         offset += part++->iov_len)
        assert_true(memcmp(part->iov_base, expected->bytes + offset, part->iov_len) == 0);
    refcount_release(&expected->refcount);
    span_iter_advance(iter, count);
}

enum code rig_read(struct rig *rig, const char *job, uint64_t id, uint32_t shard)
{
    struct span_iter iter;
    struct link *link = start_iter(rig, order_of(KIND(READ), job, id), shard, &iter);
    for (; !link->ended; rig_poll(rig))
        for (; link->waiting; link_skip(link))
            check_span(rig, &iter, link->waiting);
    assert_true(link->status.code != CODE_OK || span_iter_is_over(&iter));
    return rig_finish(rig, link);
}

const char *rig_list(struct rig *rig, const char *job)
{
    static char text[4096];
    if (rig_run(rig, KIND(LIST), job, 0))
        fail_msg("%s", rig->status.message);
    text[0] = '\0';
    for (size_t i = 0; i < rig->answer_count; i++) {
        const Wire__Checkpoint *checkpoint = rig_checkpoint(rig, i);
        text_append(text, sizeof text, "%s%s:%" PRIu64 "%s%s", i ? " " : "", checkpoint->job,
                    checkpoint->id, checkpoint->retired ? "r" : "",
                    checkpoint->damage[0] ? "!" : "");
    }
    return text;
}

/* ---- Files */

void file_write(const char *path, const char *text)
{
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

char *file_read(const char *path)
{
    char *text = NULL;
    FILE *file = fopen(path, "re");
    assert_non_null(file);
    assert_true(getdelim(&text, &(size_t){0}, '\0', file) > 0);
    fclose(file);
    return text;
}

void file_replace(const char *path, const char *old, const char *new)
{
    char *text = file_read(path);
    assert_contains(text, old);
    const char *place = strstr(text, old);
    char *changed;
    assert_true(
        asprintf(&changed, "%.*s%s%s", (int)(place - text), text, new, place + strlen(old)) >= 0);
    file_write(path, changed);
    free(changed);
    free(text);
}

void file_flip(const char *path, long offset)
{
    FILE *file = fopen(path, "r+e");
    assert_non_null(file);
    assert_int_equal(fseek(file, offset, offset < 0 ? SEEK_END : SEEK_SET), 0);
    int byte = fgetc(file);
    fseek(file, -1, SEEK_CUR);
    fputc(byte ^ 1, file);
    assert_int_equal(fclose(file), 0);
}

bool file_exists(const char *path)
{
    return access(path, F_OK) == 0;
}
