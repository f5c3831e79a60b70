/* Opens a device by name. */
#include "kernels/device.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/host_limits.h"
#include "kernels/cuda/cuda_device.h"

enum {
    MAX_ORDINAL_DIGITS = 9,
};

static bool parse_gpu(const char *name, uint32_t *ordinal)
{
    static const char prefix[] = "cuda:";
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return false;
    const char *number = name + strlen(prefix);
    size_t digits = strspn(number, "0123456789");
    if (digits == 0 || digits > MAX_ORDINAL_DIGITS || number[digits] != '\0')
        return false;
    *ordinal = (uint32_t)strtoul(number, NULL, 10);
    return true;
}

/* A driver that is installed but does not work counts as a GPU, so that the user gets its error
 * instead of a silent switch to the CPU. */
static bool machine_has_gpu(void)
{
    struct status why_none;
    return cuda_gpu_count(&why_none) > 0 || why_none.code != CODE_NOT_FOUND;
}

struct device *device_open(const char *name, uint32_t threads, struct status *status)
{
    if (strcmp(name, "auto") == 0)
        name = machine_has_gpu() ? "cuda:0" : "cpu";
    if (strcmp(name, "cpu") == 0)
        return cpu_open(threads ? threads : device_host_threads(), status);
    uint32_t ordinal;
    if (parse_gpu(name, &ordinal))
        return cuda_open(ordinal, status);
    char shown[64];
    text_escape(shown, sizeof shown, name);
    status_set(status, CODE_INVALID,
               "there is no device \"%s\"; use auto, cpu, or cuda:K for GPU number K", shown);
    return NULL;
}

uint32_t device_gpu_count(void)
{
    struct status why_none;
    return cuda_gpu_count(&why_none);
}

uint32_t device_host_threads(void)
{
    return host_threads_within_quota(HOST_ROOT, host_processors());
}
