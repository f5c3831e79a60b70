/* libFuzzer's mutator for manifests. Changes to single bytes would seldom leave valid JSON, and
 * never a document that matches its own checksum. */
#include <stdlib.h>
#include <string.h>

#include <jansson.h>

#include "common/base/text.h"
#include "storage/manifest.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static size_t draw(unsigned *seed, size_t bound)
{
    return (size_t)rand_r(seed) % bound;
}

static json_t *draw_value(unsigned *seed)
{
    static const char *const values[] = {"null",
                                         "true",
                                         "false",
                                         "[]",
                                         "{}",
                                         "-1",
                                         "0.5",
                                         "\"\"",
                                         "\"nan\"",
                                         "\"18446744073709551615\"",
                                         "\"bool\"",
                                         "\"int8\"",
                                         "\"wide\"",
                                         "\"float64\"",
                                         "\"float16\"",
                                         "\"__metadata__\"",
                                         "\"../\\n\\\"\"",
                                         "[0]",
                                         "[\"weights\"]",
                                         "\"adam\"",
                                         "\"exp_avg\""};
    if (draw(seed, 2))
        return json_integer((json_int_t)((UINT64_C(1) << draw(seed, 63)) - draw(seed, 2)));
    return json_loads(values[draw(seed, COUNT(values))], JSON_DECODE_ANY, NULL);
}

static json_t *mutate_scalar(json_t *value, unsigned *seed)
{
    if (json_is_integer(value)) {
        json_int_t number = json_integer_value(value);
        LLVMFuzzerMutate((uint8_t *)&number, 2, 2);
        return json_integer(number);
    }
    if (!json_is_string(value))
        return json_boolean(draw(seed, 2));
    char text[1100];
    text_format(text, sizeof text, "%s", json_string_value(value));
    size_t length = LLVMFuzzerMutate((uint8_t *)text, strlen(text) + !*text, sizeof text);
    json_t *changed = json_stringn(text, strnlen(text, length));
    return changed ? changed : draw_value(seed);
}

/* Returns a new reference to the value, changed somewhere, or to what takes its place. */
static json_t *mutate(json_t *value, unsigned *seed)
{
    size_t count = json_array_size(value) + json_object_size(value);
    if (draw(seed, count ? 32 : 3) == 0)
        return draw_value(seed);
    if (json_is_array(value) && count == 0)
        return json_pack("[o]", draw_value(seed));
    if (count == 0)
        return mutate_scalar(value, seed);
    size_t index = draw(seed, count);
    size_t how = draw(seed, 10);
    if (json_is_object(value)) {
        void *item = json_object_iter(value);
        while (index-- > 0)
            item = json_object_iter_next(value, item);
        json_object_iter_set_new(value, item, mutate(json_object_iter_value(item), seed));
    } else if (how == 0) {
        json_array_remove(value, index);
    } else if (how == 1) {
        json_array_insert_new(value, index, json_deep_copy(json_array_get(value, index)));
    } else {
        json_array_set_new(value, index, mutate(json_array_get(value, index), seed));
    }
    return json_incref(value);
}

static void update_checksum(json_t *root)
{
    uint64_t checksum;
    struct status status;
    json_object_del(root, "checksum");
    ensure(manifest_checksum(root, &checksum, &status));
    json_object_set_new(root, "checksum", json_sprintf("%016llx", (unsigned long long)checksum));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    if (draw(&seed, 8) == 0)
        size = LLVMFuzzerMutate(data, size, max_size);
    json_t *root = json_loadb((const char *)data, size, 0, NULL);
    if (!json_is_object(root)) {
        json_decref(root);
        return LLVMFuzzerMutate(data, size, max_size);
    }
    /* Most of a manifest is in its tensors. */
    json_t *tensors = json_object_get(root, "tensors");
    json_decref(mutate(tensors && draw(&seed, 2) ? tensors : root, &seed));
    update_checksum(root);
    size = json_dumpb(root, (char *)data, max_size, JSON_COMPACT);
    json_decref(root);
    return size < max_size ? size : max_size;
}
