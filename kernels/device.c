/* Opens a device by name. */
#include "kernels/device.h"

#include <string.h>

#include "common/text.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/host_limits.h"

struct device *device_open(const char *name, uint32_t threads, struct status *status)
{
    if (strcmp(name, "auto") == 0 || strcmp(name, "cpu") == 0)
        return cpu_open(threads ? threads : device_host_threads(), status);
    char shown[64];
    text_escape(shown, sizeof shown, name);
    status_set(status, CODE_INVALID, "this build has no device \"%s\"; use auto or cpu", shown);
    return NULL;
}

uint32_t device_host_threads(void)
{
    return host_threads_within_quota(HOST_ROOT, host_processors());
}
