#include "client/cli/master_port.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <netinet/in.h>
#include <sys/socket.h>

bool master_port_reserve(struct master_port *port, struct status *status)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    /* The socket never listens, so SO_REUSEADDR lets PyTorch's store bind the same port. */
    const int reuse = 1;
    int reserved = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (reserved < 0 || bind(reserved, (struct sockaddr *)&address, size) != 0 ||
        setsockopt(reserved, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) != 0 ||
        getsockname(reserved, (struct sockaddr *)&address, &size) != 0) {
        status_set(status, CODE_EXHAUSTED,
                   "cannot find a free loopback port for MASTER_PORT: %s; check the limit on open "
                   "files, and that the loopback interface is up",
                   strerror(errno));
        if (reserved >= 0)
            close(reserved);
        return false;
    }
    master_port_release(port);
    *port = (struct master_port){ntohs(address.sin_port), reserved};
    return true;
}

void master_port_release(struct master_port *port)
{
    if (port->number)
        close(port->socket);
    port->number = 0;
}

/* Searches one of the kernel's tables of sockets. A row starts with its index and the local
 * address, as in "7: 0100007F:1D2E", where the port is in hexadecimal. */
static bool table_has_port(const char *path, uint16_t number)
{
    FILE *table = fopen(path, "re");
    if (!table)
        return false;
    char row[256];
    bool found = false;
    while (!found && fgets(row, sizeof row, table)) {
        const char *after_index = strchr(row, ':');
        const char *after_host = after_index ? strchr(after_index + 1, ':') : NULL;
        found = after_host && strtoul(after_host + 1, NULL, 16) == number;
    }
    fclose(table);
    return found;
}

bool master_port_is_used(const struct master_port *port)
{
    return table_has_port("/proc/net/tcp", port->number) ||
           table_has_port("/proc/net/tcp6", port->number);
}
