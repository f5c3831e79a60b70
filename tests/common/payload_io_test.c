/* Tests of sending payloads from a device whose memory the host cannot address. */
#include "common/model/payload_io.h"

#include <stdlib.h>

#include "tests/check.h"

enum {
    BUCKETS = 4,
    BUCKET_BYTES = CHUNK_ELEMENTS * sizeof(float),
};

static float weights[BUCKETS * CHUNK_ELEMENTS];

static struct operand locate(const void *context, const struct tensor_range *range)
{
    (void)context;
    return (struct operand){&weights[range->first], DTYPE_F32, true};
}

static void a_message_that_grows_after_it_was_packed_ahead_has_all_its_buckets(void **state)
{
    (void)state;
    Wire__Tensor tensor = WIRE__TENSOR__INIT;
    tensor.dtype = WIRE__DTYPE__DTYPE_FLOAT32;
    struct model model = {.tensors = (Wire__Tensor *[]){&tensor}, .count = 1};
    struct tensor_range ranges[BUCKETS];
    size_t buckets[BUCKETS + 1] = {0};
    for (size_t i = 0; i < BUCKETS; i++) {
        ranges[i] = (struct tensor_range){0, CHUNK_ELEMENTS, i * CHUNK_ELEMENTS, i};
        buckets[i + 1] = i + 1;
    }
    struct shard_layout shard = {&model, ranges, BUCKETS, buckets, BUCKETS};
    struct payload_layout layout = {&shard, .fusion_bytes = 2 * BUCKET_BYTES};

    struct status status;
    struct device *device = device_open("cpu", 1, &status);
    device->host_memory = false;
    struct batch *batch = batch_new(device);
    struct link *far;
    struct pending_payload ahead = {0};
    struct payload_sender sending = {.layout = &layout, .origin = {locate}, .ahead = &ahead};
    assert_true(link_pair(&wire__frame__descriptor, &wire__frame__descriptor, &sending.link, &far));

    /* The last bucket becomes ready only after the first message has gone. */
    Wire__Weights body = WIRE__WEIGHTS__INIT;
    for (size_t first = 0; first < BUCKETS; first += 2) {
        sending.limit = first == 0 ? BUCKETS - 1 : BUCKETS;
        assert_int_equal(payload_layout_message_end(&layout, first, sending.limit), first + 2);
        assert_true(batch_send(batch, &sending, &body.base, first, first + 2, &status));
        assert_int_equal(far->waiting->payload.bytes, 2 * BUCKET_BYTES);
        link_skip(far);
    }
    link_close(far, NULL);
    link_close(sending.link, NULL);
    free(batch);
    device->ops->close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_that_grows_after_it_was_packed_ahead_has_all_its_buckets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
