#include "common/shm/fd_passing.h"

#include <errno.h>
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "common/base/system.h"
#include "common/base/text.h"

struct datagram {
    struct ticket ticket;
    uint32_t on_device;
    uint32_t is_ring;
};

/* The ancillary data that carries one descriptor, suitably aligned. */
union descriptor_control {
    struct cmsghdr rights;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static socklen_t abstract_address(struct sockaddr_un *address, const char *name)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    /* The prefix keeps an untrusted ShmOffer from naming some other program's socket. */
    text_format(address->sun_path + 1, sizeof address->sun_path - 1, "stepwell-%s", name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1));
}

static int open_socket(void)
{
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

int fd_passing_listen(char name[static FD_PASSING_NAME_BYTES], struct status *status)
{
    text_format(name, FD_PASSING_NAME_BYTES, "%016" PRIx64, system_random(NULL));
    struct sockaddr_un address;
    socklen_t length = abstract_address(&address, name);
    int listener = open_socket();
    if (listener >= 0 && bind(listener, (struct sockaddr *)&address, length) == 0)
        return listener;
    status_set(status, CODE_UNAVAILABLE, "cannot open a Unix socket: %s", strerror(errno));
    if (listener >= 0)
        close(listener);
    return -1;
}

bool fd_passing_receive(int listener, struct fd_message *message)
{
    struct datagram datagram = {0};
    union descriptor_control control;
    struct iovec part = {&datagram, sizeof datagram};
    /* With room for exactly one descriptor, the kernel closes any more. */
    struct msghdr header = {.msg_iov = &part,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = CMSG_LEN(sizeof(int))};
    ssize_t bytes = recvmsg(listener, &header, MSG_CMSG_CLOEXEC);
    if (bytes < 0)
        return false;
    *message =
        (struct fd_message){datagram.ticket, datagram.on_device != 0, -1, datagram.is_ring != 0};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(&message->descriptor, CMSG_DATA(rights), sizeof(int));
    if (message->descriptor >= 0 && bytes != sizeof datagram) {
        close(message->descriptor);
        message->descriptor = -1;
    }
    return true;
}

bool fd_passing_send(const char *name, const struct fd_message *message, struct status *status)
{
    struct datagram datagram = {message->ticket, message->on_device, message->is_ring};
    union descriptor_control control = {.bytes = {0}};
    control.rights.cmsg_len = CMSG_LEN(sizeof(int));
    control.rights.cmsg_level = SOL_SOCKET;
    control.rights.cmsg_type = SCM_RIGHTS;
    memcpy(control.bytes + CMSG_LEN(0), &message->descriptor, sizeof(int));
    struct sockaddr_un address;
    struct iovec part = {&datagram, sizeof datagram};
    struct msghdr header = {.msg_name = &address,
                            .msg_namelen = abstract_address(&address, name),
                            .msg_iov = &part,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = message->descriptor < 0 ? 0 : sizeof control};
    int sender = open_socket();
    int error = 0;
    if (sender < 0 || sendmsg(sender, &header, MSG_NOSIGNAL) < 0)
        error = errno;
    if (sender >= 0)
        close(sender);
    if (error == ECONNREFUSED)
        return fail(status, CODE_NOT_FOUND, "the shard is on another machine or in another pod");
    if (error)
        return fail(status, error == EAGAIN ? CODE_UNAVAILABLE : CODE_INTERNAL,
                    "cannot pass the region to the shard: %s", strerror(error));
    return true;
}

bool fd_passing_place(char *place, size_t size, struct status *status)
{
    char boot[40];
    struct stat network;
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    bool ok = file && fscanf(file, "%39s", boot) == 1 && stat("/proc/self/ns/net", &network) == 0;
    if (file)
        fclose(file);
    if (!ok)
        return fail(status, CODE_UNSUPPORTED, "/proc does not say which machine this is");
    text_format(place, size, "%s/%ju", boot, (uintmax_t)network.st_ino);
    return true;
}
