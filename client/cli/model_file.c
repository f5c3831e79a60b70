#include "client/cli/model_file.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "kernels/convert.h"
#include "storage/safetensors.h"

enum {
    BLOCK_ELEMENTS = 16384,
    WIDEST_BYTES = 8,
};

/* Adds the tensors to the header, those with the widest elements first, so that every tensor is
 * aligned for a reader that maps the file. */
static void lay_out(struct model_file *file, const uint8_t *arrays,
                    struct safetensors_header *header)
{
    for (size_t width = WIDEST_BYTES; width > 0; width /= 2) {
        for (size_t i = 0; i < file->model->count; i++) {
            const Wire__Tensor *tensor = file->model->tensors[i];
            enum dtype dtype = tensor_dtype(tensor, file->dtype);
            if (dtype_bytes(dtype) != width || (tensor->buffer && !(arrays[i] & ARRAYS_WEIGHTS)))
                continue;
            file->offsets[i] = header->data_bytes;
            safetensors_add(header, tensor->name, dtype, tensor->shape, tensor->n_shape);
            for (size_t k = 0; k < tensor->n_aliases; k++)
                safetensors_add(header, tensor->aliases[k], dtype, tensor->shape, tensor->n_shape);
        }
    }
}

bool model_file_begin(struct model_file *file, struct atomic_file *output,
                      const struct model *model, const uint8_t *arrays, enum dtype dtype,
                      uint64_t step, struct status *status)
{
    *file = (struct model_file){output, model, dtype,
                                .offsets = calloc(model->count, sizeof(uint64_t))};
    if (!file->offsets)
        return fail_memory(status);
    char step_text[24];
    text_format(step_text, sizeof step_text, "%" PRIu64, step);
    struct safetensors_header header;
    safetensors_begin(&header, (const char *[]){"format", "pt", "step", step_text, NULL});
    lay_out(file, arrays, &header);
    if (!safetensors_end(&header, status))
        return false;
    for (size_t i = 0; i < model->count; i++)
        file->offsets[i] += header.size;
    file->bytes = header.size + header.data_bytes;
    file->written_bytes = header.size;
    bool ok = atomic_file_write(output, 0, header.bytes, header.size, status);
    free(header.bytes);
    return ok;
}

/* Rounds to a 16-bit type, and returns whether any finite value became infinite. */
static bool narrow(uint16_t *to, const float *from, size_t count, enum dtype dtype)
{
    uint32_t too_large = dtype == DTYPE_BF16 ? F32_OVERFLOWS_BF16 : F32_OVERFLOWS_F16;
    unsigned overflows = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = float_bits(fabsf(from[i]));
        overflows |= magnitude >= too_large && magnitude < F32_INFINITY;
        to[i] = dtype == DTYPE_BF16 ? bf16_narrow(from[i]) : f16_narrow(from[i]);
    }
    return overflows;
}

static bool write_block(struct model_file *file, struct span span, struct payload_reader *reader,
                        struct status *status)
{
    const Wire__Tensor *tensor = file->model->tensors[span.tensor];
    enum dtype from = tensor_dtype(tensor, DTYPE_F32);
    enum dtype to = tensor_dtype(tensor, file->dtype);
    float received[BLOCK_ELEMENTS * (WIDEST_BYTES / sizeof(float))];
    uint16_t rounded[BLOCK_ELEMENTS];
    payload_copy(reader, received, span.count * dtype_bytes(from));
    if (to != from) {
        bool overflowed = narrow(rounded, received, span.count, to);
        if (overflowed && !file->overflowed)
            file->overflowed = tensor;
    }

    const void *data = to == from ? (const void *)received : rounded;
    size_t element_bytes = dtype_bytes(to);
    for (size_t copy = 0; copy <= tensor->n_aliases; copy++) {
        uint64_t offset =
            file->offsets[span.tensor] + (copy * tensor->elements + span.first) * element_bytes;
        if (!atomic_file_write(file->output, offset, data, span.count * element_bytes, status))
            return false;
        file->written_bytes += span.count * element_bytes;
    }
    return true;
}

bool model_file_write(struct model_file *file, struct span span, const struct payload *payload,
                      struct status *status)
{
    struct payload_reader reader = {.payload = payload};
    for (uint64_t end = span.first + span.count; span.first < end; span.first += span.count) {
        span.count = end - span.first < BLOCK_ELEMENTS ? end - span.first : BLOCK_ELEMENTS;
        if (!write_block(file, span, &reader, status))
            return false;
    }
    return true;
}

void model_file_free(struct model_file *file)
{
    free(file->offsets);
}
