"""Beyond loopback, HTTP/2's flow-control window lets a peer have many messages in flight."""

import json
import sys

import pytest

from harness import CLI, DEADLINE_SECONDS, run
from pytorch.namespace import private_machine, wrapper

pytestmark = pytest.mark.native

HOST = "192.0.2.1"  # in a private network
MIB = 2**20

# This program opens HTTP/2 with a shard, and then with a client, and prints the window that each
# grants. Each has sent its opening credit by the time that it answers a ping.
PEER = r"""
import json, socket, subprocess, sys

host, port, cli, seconds = sys.argv[1:]
socket.setdefaulttimeout(float(seconds))
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
SETTINGS, PING, WINDOW_UPDATE = 4, 6, 8

def frame(kind, body=b""):
    return len(body).to_bytes(3, "big") + bytes([kind, 0, 0, 0, 0, 0]) + body

def window(connection):
    credit = 65535
    for _ in range(2):
        connection.sendall(frame(SETTINGS) + frame(PING, bytes(8)))
        header = bytes(9)
        while header[3:5] != bytes([PING, 1]):
            header = connection.recv(9, socket.MSG_WAITALL)
            length = int.from_bytes(header[:3], "big")
            body = connection.recv(length, socket.MSG_WAITALL) if length else b""
            if header[3] == WINDOW_UPDATE and header[5:] == bytes(4):
                credit += int.from_bytes(body, "big")
    return credit

with socket.create_connection((host, port)) as shard, socket.create_server((host, 0)) as listener:
    shard.sendall(PREFACE)
    client = subprocess.Popen([cli, "status", f"--address={host}:{listener.getsockname()[1]}"])
    try:
        connection = listener.accept()[0]
        assert connection.recv(len(PREFACE), socket.MSG_WAITALL) == PREFACE
        print(json.dumps([window(shard), window(connection)]))
    finally:
        client.kill()
        client.wait()
"""


def test_a_shard_and_a_client_each_open_their_window_by_mebibytes(cluster):
    with private_machine(f"ip address add {HOST} dev lo") as holder:
        shard = cluster(listen=f"{HOST}:0", flags=["--insecure"], wrapper=wrapper(holder))
        arguments = *shard.address.split(":"), CLI, str(DEADLINE_SECONDS)
        result = run(*wrapper(holder), sys.executable, "-S", "-c", PEER, *arguments)
    assert result.returncode == 0, result.stderr
    assert min(json.loads(result.stdout)) >= 2 * MIB
