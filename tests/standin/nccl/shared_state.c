#include "tests/standin/nccl/shared_state.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <sys/mman.h>
#include <sys/random.h>

struct memfd_name {
    char text[64];
};

static struct memfd_name name_of(const struct shared_state_address *address)
{
    struct memfd_name name;
    snprintf(name.text, sizeof name.text, "standin-nccl-%016" PRIx64, address->nonce);
    return name;
}

bool shared_state_create(struct shared_state_address *address)
{
    address->process = getpid();
    if (getrandom(&address->nonce, sizeof address->nonce, 0) != sizeof address->nonce)
        return false;
    address->descriptor = memfd_create(name_of(address).text, MFD_CLOEXEC);
    if (address->descriptor < 0)
        return false;
    if (ftruncate(address->descriptor, sizeof(struct shared_state)) == 0)
        return true;
    close(address->descriptor);
    return false;
}

/* Checks the file's name, since its creator may have closed the descriptor and reused the
 * number. */
static bool is_shared_state(const char *path, const struct shared_state_address *address)
{
    char target[128] = "";
    return readlink(path, target, sizeof target - 1) > 0 && strstr(target, name_of(address).text);
}

struct shared_state *shared_state_open(const struct shared_state_address *address)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", address->process, address->descriptor);
    int descriptor = is_shared_state(path, address) ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return NULL;
    void *shared =
        mmap(NULL, sizeof(struct shared_state), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return shared == MAP_FAILED ? NULL : shared;
}

void shared_state_close(struct shared_state *shared, const struct shared_state_address *address)
{
    munmap(shared, sizeof *shared);
    if (address->process == getpid())
        close(address->descriptor);
}
