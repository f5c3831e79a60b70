/* Uses all the shared maths in device code, so that nvcc has to compile it. Never run. */
#include "kernels/convert.h"
#include "kernels/norm_chunk.h"
#include "kernels/rules/all.h"

#define DEFINE_KERNEL(name, fewest, most)                                                    \
    __global__ void name##_kernel(struct rule_step step, float sum, struct element *element) \
    {                                                                                        \
        element_update(name##_element, &step, most, 1.0F, sum, element);                     \
    }
FOR_EACH_RULE(DEFINE_KERNEL)

__global__ void convert_kernel(uint16_t *bits, enum dtype from, enum dtype to)
{
    if (bits[0] < least_nonfinite_bits(from, to))
        bits[0] = f16_narrow(bf16_widen(bits[0]));
    bits[1] = bf16_narrow(f16_widen(bits[1]));
}

__global__ void norm_kernel(const float *elements, enum norm_kind kind, struct norm *norm)
{
    double result = norm_join(norm_term(elements[0], kind), norm_term(elements[1], kind), kind);
    norm_enter(norm, norm_entry_of(result, kind));
}
