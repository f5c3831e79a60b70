/* Parsing messages that arrive in slices, with protobuf-c's own packing as the reference. */
#include <stdlib.h>

#include "common/wire/frame.h"
#include "tests/check.h"

enum {
    PAYLOAD_BYTES = 300,
    WIRE_BYTES = 400,
};

/* Packs a frame with protobuf-c, which puts the payload between the round id and the body. Our own
 * senders put it last. */
static size_t pack(uint8_t *wire, uint8_t *payload)
{
    for (size_t i = 0; i < PAYLOAD_BYTES; i++)
        payload[i] = (uint8_t)(i * 7);
    Wire__Push push = WIRE__PUSH__INIT;
    push.first_bucket = 1234567;
    Wire__Frame frame = WIRE__FRAME__INIT;
    frame.epoch = UINT64_MAX;
    frame.payload = (ProtobufCBinaryData){PAYLOAD_BYTES, payload};
    frame.body_case = WIRE__FRAME__BODY_PUSH;
    frame.push = &push;
    return protobuf_c_message_pack(&frame.base, wire);
}

/* Decodes the bytes, cut at random into slices of up to 8. */
static struct message *decode(uint8_t *wire, size_t bytes, uint64_t *random, struct status *status)
{
    struct iovec parts[2 * WIRE_BYTES];
    struct counted_buffer *owner = counted_buffer_new(0);
    struct payload sliced = {parts, 0, bytes, &owner->refcount};
    for (size_t done = 0; done < bytes; done += parts[sliced.count++].iov_len) {
        size_t length = next_random(random) % 9;
        parts[sliced.count] =
            (struct iovec){wire + done, length < bytes - done ? length : bytes - done};
    }
    struct message *message = message_decode(&wire__frame__descriptor, &sliced, status);
    refcount_release(&owner->refcount);
    return message;
}

static void a_payload_is_read_in_place_however_it_was_cut(void **state)
{
    (void)state;
    uint8_t wire[WIRE_BYTES];
    uint8_t payload[PAYLOAD_BYTES];
    size_t bytes = pack(wire, payload);
    for (uint64_t seed = 0; seed < 200; seed++) {
        struct status status;
        struct message *message = decode(wire, bytes, &(uint64_t){seed}, &status);
        assert_non_null(message);
        assert_int_equal(message_frame(message)->epoch, UINT64_MAX);
        assert_int_equal(message_frame(message)->push->first_bucket, 1234567);
        assert_int_equal(message->payload.bytes, PAYLOAD_BYTES);
        assert_in_range((uintptr_t)message->payload.parts[0].iov_base, (uintptr_t)wire,
                        (uintptr_t)(wire + bytes));
        uint8_t copy[PAYLOAD_BYTES];
        payload_copy(&(struct payload_reader){.payload = &message->payload}, copy, PAYLOAD_BYTES);
        assert_memory_equal(copy, payload, PAYLOAD_BYTES);
        message_free(message);
    }
}

static void damage_is_refused_or_read_as_protobuf_c_reads_it(void **state)
{
    (void)state;
    size_t refused = 0;
    for (uint64_t seed = 0; seed < 20000; seed++) {
        uint64_t random = seed;
        uint8_t wire[WIRE_BYTES];
        uint8_t payload[PAYLOAD_BYTES];
        size_t bytes = pack(wire, payload);
        wire[next_random(&random) % 14] = (uint8_t)next_random(&random);
        wire[bytes - 1 - next_random(&random) % 8] = (uint8_t)next_random(&random);
        bytes -= seed % 3 ? 0 : next_random(&random) % bytes;
        struct status status;
        struct message *message = decode(wire, bytes, &random, &status);
        ProtobufCMessage *reference =
            protobuf_c_message_unpack(&wire__frame__descriptor, NULL, bytes, wire);
        if (!message) {
            assert_status(&status, CODE_INVALID, "malformed");
            refused++;
        } else if (reference) {
            assert_int_equal(message->payload.bytes, ((Wire__Frame *)reference)->payload.len);
        }
        message_free(message);
        protobuf_c_message_free_unpacked(reference, NULL);
    }
    assert_in_range(refused, 1000, 19000);
}

/* protobuf-c accepts field 0 with a padded tag, but then refuses its own packing of that field. */
static void unknown_fields_are_not_passed_on(void **state)
{
    (void)state;
#define UNKNOWN 0x82, 0x00, 1, 'x'
    uint8_t wire[] = {UNKNOWN, 12 << 3 | 2, 16,         UNKNOWN, 4 << 3 | 2,
                      4,       UNKNOWN,     6 << 3 | 2, 4,       UNKNOWN};
    uint8_t known[] = {12 << 3 | 2, 4, 4 << 3 | 2, 0, 6 << 3 | 2, 0};
    struct status status;
    struct message *message = decode(wire, sizeof wire, &(uint64_t){1}, &status);
    assert_non_null(message);
    assert_int_equal(protobuf_c_message_pack(message->body, wire), sizeof known);
    assert_memory_equal(wire, known, sizeof known);
    message_free(message);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_payload_is_read_in_place_however_it_was_cut),
        cmocka_unit_test(damage_is_refused_or_read_as_protobuf_c_reads_it),
        cmocka_unit_test(unknown_fields_are_not_passed_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
