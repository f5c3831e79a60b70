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

/* Adds a tensor that has these arrays. One with moments counts as trained. */
static void add_tensor(struct sample_state *sample, Wire__Tensor tensor, uint8_t arrays)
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

uint8_t number_of_rule(const char *name)
{
    struct status status;
    return rule_number(rule_find(name, &status));
}

void sample_make(struct sample_state *sample, uint64_t elements, uint32_t shards)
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
    record->rules = (ProtobufCBinaryData){SAMPLE_TENSORS, sample->rules};
    memset(sample->rules, number_of_rule("adamw"), SAMPLE_TENSORS);
    record->scalars = memset(sample->scalars, 0, sizeof sample->scalars);
    record->n_scalars = sizeof sample->scalars / sizeof *sample->scalars;
    record->step = 10;
    record->lineage = &sample->lineage.wire;
    record->tensors = sample->model.tensors;
    record->steps = sample->steps;
    record->n_tensors = record->n_steps = SAMPLE_TENSORS;
    record->arrays = (ProtobufCBinaryData){SAMPLE_TENSORS, sample->arrays};
    sample_set_shards(sample, shards);
}

Wire__DataCursor *sample_cursor(void)
{
    static uint64_t used[] = {300, 320, UINT64_C(1) << 54, (UINT64_C(1) << 54) + 1};
    static Wire__DataOrder order = WIRE__DATA_ORDER__INIT;
    static Wire__DataCursor cursor = WIRE__DATA_CURSOR__INIT;
    order.length = 100;
    order.shuffle = true;
    order.seed = UINT64_MAX;
    cursor.order = &order;
    cursor.data_epoch = 3;
    cursor.first = 300;
    cursor.used = used;
    cursor.n_used = sizeof used / sizeof *used;
    return &cursor;
}

void sample_mix_rules(struct sample_state *sample)
{
    for (size_t i = 0; i < SAMPLE_TENSORS; i++) {
        const Wire__Tensor *tensor = sample->model.tensors[i];
        if (tensor->n_shape == 2) {
            sample->rules[i] = number_of_rule("adafactor");
            sample->arrays[i] = 7; /* the weights, row_var and col_var */
        } else if (tensor->n_shape == 0) {
            sample->rules[i] = number_of_rule("asgd");
            sample->arrays[i] = 3;
            sample->scalars[i * RULE_MAX_SCALARS] = 0.1F;
            sample->scalars[i * RULE_MAX_SCALARS + 1] = 0.25F;
        }
    }
}

void sample_set_shards(struct sample_state *sample, uint32_t shards)
{
    free(sample->record.map);
    sample->record.map = shards ? map_make(&sample->model, (uint8_t[]){0x0e}, NULL, shards) : NULL;
}

/* Returns the first `count` elements of the iterator's next span. Each is made by writing a whole
 * word, so the buffer has a word to spare. */
static struct counted_buffer *sample_elements(const struct sample_state *sample,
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

static void append_log_line(void *context, enum log_level level, const char *line)
{
    struct storage_rig *rig = context;
    text_append(rig->log, sizeof rig->log, "%s%s\n", level == LOG_INFO ? "" : "warning: ", line);
}

void rig_open(struct storage_rig *rig, const char *storage)
{
    storage_service_close(rig->service);
    rig->service = storage_service_open(storage, (struct log){append_log_line, rig}, &rig->status);
    if (!rig->service)
        fail_msg("%s", rig->status.message);
}

void rig_set_retention(struct storage_rig *rig, int experiment_best, int trial_best,
                       int trial_latest)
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
    struct storage_rig *rig = *state = calloc(1, sizeof *rig);
    assert_non_null(rig);
    text_format(rig->folder, sizeof rig->folder, "/tmp/stepwell-test-XXXXXX");
    assert_non_null(mkdtemp(rig->folder));
    assert_int_equal(chdir(rig->folder), 0);
    lineage_begin(&rig->sample.lineage, 1, 1);
    sample_make(&rig->sample, 5000, 2);
    rig_open(rig, "storage");
    return 0;
}

static void free_answers(struct storage_rig *rig)
{
    while (rig->answer_count > 0)
        message_free(rig->answers[--rig->answer_count]);
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about;
    (void)type;
    (void)place;
    return remove(path);
}

int rig_tear_down(void **state)
{
    struct storage_rig *rig = *state;
    storage_service_close(rig->service);
    free_answers(rig);
    model_free(&rig->sample.model);
    free(rig->sample.record.map);
    int result = chdir("/");
    if (result == 0)
        result = nftw(rig->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(rig);
    return result;
}

/* ---- Requests */

Wire__StorageRequest make_request(Wire__StorageRequest__Kind kind, const char *job, uint64_t id)
{
    Wire__StorageRequest request = WIRE__STORAGE_REQUEST__INIT;
    request.kind = kind;
    request.job = job;
    request.checkpoint = id;
    request.writer = 1;
    return request;
}

struct link *rig_start(struct storage_rig *rig, const Wire__StorageRequest *request)
{
    struct link *link = storage_service_call(rig->service);
    assert_non_null(link);
    frame_send(link, (struct round_id){0}, &request->base, NULL);
    return link;
}

void rig_poll(struct storage_rig *rig)
{
    /* A real caller sleeps once the service is idle, so it must be busy while anyone waits. */
    assert_true(storage_service_is_busy(rig->service));
    if (!storage_service_poll(rig->service))
        poll(NULL, 0, 1);
}

void rig_poll_until_idle(struct storage_rig *rig)
{
    while (storage_service_is_busy(rig->service))
        rig_poll(rig);
}

enum code rig_finish(struct storage_rig *rig, struct link *link)
{
    free_answers(rig);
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

enum code rig_run(struct storage_rig *rig, Wire__StorageRequest__Kind kind, const char *job,
                  uint64_t id)
{
    Wire__StorageRequest request = make_request(kind, job, id);
    request.writer = rig->sample.lineage.wire.writer;
    request.step = rig->sample.record.step;
    return rig_finish(rig, rig_start(rig, &request));
}

const Wire__Checkpoint *rig_checkpoint(const struct storage_rig *rig, size_t index)
{
    assert_true(index < rig->answer_count);
    const Wire__Frame *frame = message_frame(rig->answers[index]);
    assert_int_equal(frame->body_case, WIRE__FRAME__BODY_CHECKPOINT);
    return frame->checkpoint;
}

/* The payload is in two slices, which may split an element, as slices from the network do. */
void rig_send_span(struct storage_rig *rig, struct link *link, struct span_iter *iter,
                   uint64_t max_elements)
{
    uint64_t count = iter->next.count < max_elements ? iter->next.count : max_elements;
    size_t bytes = count * dtype_bytes(span_iter_dtype(iter, DTYPE_F32));
    struct counted_buffer *buffer = sample_elements(&rig->sample, iter, count);
    struct iovec parts[] = {{buffer->bytes, bytes / 3},
                            {buffer->bytes + bytes / 3, bytes - bytes / 3}};
    span_iter_send(iter, link, &(struct payload){parts, 2, bytes, &buffer->refcount});
    refcount_release(&buffer->refcount);
    span_iter_advance(iter, count);
}

/* Starts a WRITE or a READ for one shard of the sample, and an iterator over that shard's spans. */
static struct link *start_shard_request(struct storage_rig *rig, Wire__StorageRequest request,
                                        uint32_t shard, struct span_iter *iter)
{
    request.record = &rig->sample.record;
    request.shard = shard;
    request.writer = rig->sample.lineage.wire.writer;
    *iter = span_iter_from_record(request.record);
    iter->one_shard = true;
    iter->shard = shard;
    span_iter_start(iter);
    return rig_start(rig, &request);
}

struct link *rig_start_write(struct storage_rig *rig, const char *job, uint64_t id, uint32_t shard,
                             struct span_iter *iter)
{
    return start_shard_request(rig, make_request(KIND(WRITE), job, id), shard, iter);
}

enum code rig_write(struct storage_rig *rig, const char *job, uint64_t id, uint32_t shard)
{
    struct span_iter iter;
    struct link *link = rig_start_write(rig, job, id, shard, &iter);
    /* The spans have uneven sizes, so that they end at many places within entries. */
    for (uint64_t turn = 0; !span_iter_is_over(&iter) && !link->ended;) {
        if (link_has_room(link))
            rig_send_span(rig, link, &iter, 1 + turn++ * 99991 % 300007);
        else
            rig_poll(rig);
    }
    return rig_finish(rig, link);
}

enum code rig_write_and_commit(struct storage_rig *rig, const char *job, uint64_t id)
{
    struct message *written[RIG_MAX_ANSWERS];
    Wire__Receipt *receipts[RIG_MAX_ANSWERS];
    Wire__StorageRequest request = make_request(KIND(COMMIT), job, id);
    request.record = &rig->sample.record;
    request.receipts = receipts;
    request.writer = rig->sample.lineage.wire.writer;
    for (uint32_t shard = 0; shard < request.record->map->shards; shard++) {
        if (rig_write(rig, job, id, shard) != CODE_OK)
            break;
        written[shard] = rig->answers[--rig->answer_count];
        receipts[request.n_receipts++] = message_frame(written[shard])->receipt;
    }
    if (rig->status.code == CODE_OK)
        rig_finish(rig, rig_start(rig, &request));
    for (size_t shard = 0; shard < request.n_receipts; shard++)
        message_free(written[shard]);
    return rig->status.code;
}

uint64_t rig_begin(struct storage_rig *rig, const char *job, uint64_t after)
{
    if (rig_run(rig, KIND(BEGIN), job, after))
        fail_msg("%s", rig->status.message);
    return rig_checkpoint(rig, 0)->id;
}

uint64_t rig_save(struct storage_rig *rig, const char *job)
{
    uint64_t id = rig_begin(rig, job, 0);
    if (rig_write_and_commit(rig, job, id))
        fail_msg("%s", rig->status.message);
    lineage_set_parent(&rig->sample.lineage, id, rig->sample.lineage.wire.writer);
    return id;
}

void rig_start_history(struct storage_rig *rig)
{
    uint64_t writer = rig->sample.lineage.wire.writer + 1;
    lineage_begin(&rig->sample.lineage, writer, writer);
}

void rig_resume(struct storage_rig *rig, const char *job, uint64_t id)
{
    uint64_t writer = rig->sample.lineage.wire.writer + 1;
    if (rig_run(rig, KIND(OPEN), job, id))
        fail_msg("%s", rig->status.message);
    const Wire__Record *record = message_frame(rig->answers[rig->answer_count - 1])->record;
    lineage_copy(&rig->sample.lineage, record->lineage);
    rig->sample.lineage.wire.writer = writer;
    rig->sample.record.step = record->step;
}

bool rig_probe(struct storage_rig *rig, uint64_t *storage_id)
{
    return storage_service_probe(rig->service, KIND(PROBE), storage_id, &rig->status);
}

static void check_span(struct storage_rig *rig, struct span_iter *iter,
                       const struct message *message)
{
    uint64_t count = span_iter_check(iter, message, DTYPE_F32, &rig->status);
    assert_in_range(count, 1, span_iter_message_elements(iter));
    struct counted_buffer *expected = sample_elements(&rig->sample, iter, count);
    size_t offset = 0;
    for (const struct iovec *part = message->payload.parts; offset < message->payload.bytes;
         part++) {
        assert_true(memcmp(part->iov_base, expected->bytes + offset, part->iov_len) == 0);
        offset += part->iov_len;
    }
    refcount_release(&expected->refcount);
    span_iter_advance(iter, count);
}

enum code rig_read(struct storage_rig *rig, const char *job, uint64_t id, uint32_t shard)
{
    struct span_iter iter;
    struct link *link = start_shard_request(rig, make_request(KIND(READ), job, id), shard, &iter);
    for (; !link->ended; rig_poll(rig))
        for (; link->waiting; link_skip(link))
            check_span(rig, &iter, link->waiting);
    assert_true(link->status.code != CODE_OK || span_iter_is_over(&iter));
    return rig_finish(rig, link);
}

const char *rig_list(struct storage_rig *rig, const char *job)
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

void file_flip_bit(const char *path, long offset)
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
