/* An Ethernet switch that holds every frame for a fixed time.
 *
 *   stepwell-bench-switch PORTS MICROSECONDS
 *
 * Its ports are the TAP devices tap1, tap2 and so on. A frame goes to the port that the last byte
 * of its destination names, or else to all the others. The program prints a line once the devices
 * exist, and ends when its standard input does. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/queue.h>

#include "bench/native/support.h"

enum {
    MAX_PORTS = 64,
    /* TCP's super-packets cross whole, behind a header that says how they would be cut. */
    MAX_FRAME_BYTES = 1 << 17,
    DESTINATION_OFFSET = sizeof(struct virtio_net_hdr),
};

struct held_frame {
    STAILQ_ENTRY(held_frame) entry;
    double due_seconds;
    size_t port;
    size_t bytes;
    unsigned char data[];
};

static STAILQ_HEAD(, held_frame) frames = STAILQ_HEAD_INITIALIZER(frames);
static struct pollfd ports[1 + MAX_PORTS]; /* the first is standard input */
static size_t port_count;

static int open_tap(size_t port)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "tap%u", (unsigned)port);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request) != 0 ||
        ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0)
        err(1, "cannot make %s", request.ifr_name);
    return tap;
}

static void receive_frames(size_t port, double delay_seconds)
{
    static unsigned char buffer[MAX_FRAME_BYTES];
    for (ssize_t bytes; (bytes = read(ports[port].fd, buffer, sizeof buffer)) > 0;) {
        struct held_frame *frame = malloc(sizeof *frame + (size_t)bytes);
        if (!frame)
            err(1, "cannot hold a frame");
        *frame = (struct held_frame){
            .due_seconds = now_seconds() + delay_seconds, .port = port, .bytes = (size_t)bytes};
        memcpy(frame->data, buffer, frame->bytes);
        STAILQ_INSERT_TAIL(&frames, frame, entry);
    }
}

static void forward(const struct held_frame *frame)
{
    const unsigned char *destination = frame->data + DESTINATION_OFFSET;
    bool is_multicast = destination[0] & 1;
    for (size_t port = 1; port <= port_count; port++) {
        if (port == frame->port || (!is_multicast && port != destination[ETH_ALEN - 1]))
            continue;
        /* A port that is not yet up refuses frames with EIO, and they are lost. */
        if (write(ports[port].fd, frame->data, frame->bytes) < 0 && errno != EIO)
            err(1, "cannot forward a frame");
    }
}

/* Forwards the frames that are due, and returns how long it is until the next one. */
static struct timespec forward_due_frames(void)
{
    for (struct held_frame *frame; (frame = STAILQ_FIRST(&frames));) {
        double left_seconds = frame->due_seconds - now_seconds();
        if (left_seconds > 0)
            return (struct timespec){.tv_nsec = (long)(1e9 * left_seconds)};
        STAILQ_REMOVE_HEAD(&frames, entry);
        forward(frame);
        free(frame);
    }
    return (struct timespec){.tv_sec = 1};
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: stepwell-bench-switch PORTS MICROSECONDS");
    port_count = parse_number(argv[1], 1, MAX_PORTS);
    double delay_seconds = 1e-6 * (double)parse_number(argv[2], 1, 999999);
    for (size_t port = 0; port <= port_count; port++)
        ports[port] = (struct pollfd){port == 0 ? STDIN_FILENO : open_tap(port), POLLIN, 0};
    puts("ready");
    fflush(stdout);

    while (!ports[0].revents) {
        struct timespec timeout = forward_due_frames();
        ppoll(ports, 1 + port_count, &timeout, NULL);
        for (size_t port = 1; port <= port_count; port++)
            if (ports[port].revents)
                receive_frames(port, delay_seconds);
    }
    return 0;
}
