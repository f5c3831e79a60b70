#include "common/grpc/congestion.h"

#include <dirent.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <arpa/inet.h>
#include <linux/tcp.h>
#include <sys/socket.h>

#include "common/base/text.h"

enum {
    MAX_LOCAL_ROUND_TRIP_MICROSECONDS = 2000
};

static bool uses_bbr(int descriptor)
{
    char name[16] = "";
    socklen_t length = sizeof name - 1;
    return getsockopt(descriptor, IPPROTO_TCP, TCP_CONGESTION, name, &length) == 0 &&
           strncmp(name, "bbr", strlen("bbr")) == 0;
}

static bool is_default_bbr(void)
{
    int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return false;
    bool is_bbr = uses_bbr(probe);
    close(probe);
    return is_bbr;
}

static bool is_connected_to(int descriptor, const char *peer)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address = {0};
    socklen_t length = sizeof address;
    if (getpeername(descriptor, &address.any, &length) != 0 ||
        (address.any.sa_family != AF_INET && address.any.sa_family != AF_INET6))
        return false;

    /* gRPC reaches an IPv4 peer through an IPv6 socket where it can, and still names it as IPv4. */
    const void *v4 = address.any.sa_family == AF_INET ? &address.v4.sin_addr : NULL;
    if (!v4 && IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr))
        v4 = &address.v6.sin6_addr.s6_addr[sizeof(struct in6_addr) - sizeof(struct in_addr)];
    char host[INET6_ADDRSTRLEN];
    inet_ntop(v4 ? AF_INET : AF_INET6, v4 ? v4 : &address.v6.sin6_addr, host, sizeof host);
    char name[sizeof host + sizeof "ipv6:%5B%5D:65535"];
    text_format(name, sizeof name, v4 ? "ipv4:%s:%u" : "ipv6:%%5B%s%%5D:%u", host,
                ntohs(address.v4.sin_port));
    return strcmp(name, peer) == 0;
}

static bool is_local(int descriptor)
{
    struct tcp_info info = {0};
    socklen_t length = sizeof info;
    return getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
           info.tcpi_min_rtt <= MAX_LOCAL_ROUND_TRIP_MICROSECONDS;
}

static bool set_congestion_control(int descriptor, const char *name)
{
    return setsockopt(descriptor, IPPROTO_TCP, TCP_CONGESTION, name, (socklen_t)strlen(name)) == 0;
}

void congestion_avoid_bbr(const char *peer)
{
    /* gRPC's public API does not show its sockets, so they are found among the process's. */
    DIR *descriptors = is_default_bbr() ? opendir("/proc/self/fd") : NULL;
    if (!descriptors)
        return;
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        int descriptor = (int)strtol(entry->d_name, NULL, 10);
        if (is_connected_to(descriptor, peer) && uses_bbr(descriptor) && is_local(descriptor) &&
            !set_congestion_control(descriptor, "cubic"))
            set_congestion_control(descriptor, "reno");
    }
    closedir(descriptors);
}
