"""The bytes that this process has really exchanged, by the kernel's count for its TCP sockets."""

import contextlib
import os
import socket
import stat
import struct

# In Linux's struct tcp_info: tcpi_bytes_acked, then tcpi_bytes_received.
_COUNTS = struct.Struct("=120xQQ")


def tcp_bytes():
    """Return the bytes sent and received so far, over the sockets that are still open."""
    sent = received = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTS.size)
            out, back = _COUNTS.unpack(info)
            sent, received = sent + out, received + back
    return sent, received


def bytes_during(work):
    before = tcp_bytes()
    work()
    return [now - then for now, then in zip(tcp_bytes(), before, strict=True)]
