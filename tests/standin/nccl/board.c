#include "tests/standin/nccl/board.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <sys/mman.h>
#include <sys/random.h>

struct name {
    char text[64];
};

static struct name name_of(const struct board_address *address)
{
    struct name name;
    snprintf(name.text, sizeof name.text, "standin-nccl-%016" PRIx64, address->nonce);
    return name;
}

bool board_create(struct board_address *address)
{
    address->process = getpid();
    if (getrandom(&address->nonce, sizeof address->nonce, 0) != sizeof address->nonce)
        return false;
    address->descriptor = memfd_create(name_of(address).text, MFD_CLOEXEC);
    if (address->descriptor < 0)
        return false;
    if (ftruncate(address->descriptor, sizeof(struct board)) == 0)
        return true;
    close(address->descriptor);
    return false;
}

/* The maker may have closed the descriptor, and have another file under that number by now. */
static bool is_board(const char *path, const struct board_address *address)
{
    char target[128] = "";
    return readlink(path, target, sizeof target - 1) > 0 && strstr(target, name_of(address).text);
}

struct board *board_open(const struct board_address *address)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", address->process, address->descriptor);
    int descriptor = is_board(path, address) ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return NULL;
    void *board =
        mmap(NULL, sizeof(struct board), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return board == MAP_FAILED ? NULL : board;
}

void board_close(struct board *board, const struct board_address *address)
{
    munmap(board, sizeof *board);
    if (address->process == getpid())
        close(address->descriptor);
}
