"""Networks that a test can break: a proxy on loopback, and two machines joined by a cable."""

import contextlib
import select
import socket
import subprocess
import threading

import harness
from pytorch import namespace


class Proxy:
    """Passes connections on to `target`, which may be set after `address` has been given out."""

    def __init__(self, target=None):
        self.target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._first_bytes = {}
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self._listener.close()
        self.drop(lambda _: True)
        for thread in self._threads:
            thread.join()

    def drop(self, is_chosen):
        """End each connection for which `is_chosen(the caller's first bytes)` holds, and return how
        many there were."""
        chosen = [
            near for near, first_bytes in self._first_bytes.copy().items() if is_chosen(first_bytes)
        ]
        for near in chosen:
            with contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)
        return len(chosen)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self._first_bytes[near] = b""
                self._threads.append(threading.Thread(target=self._forward, args=(near,)))
                self._threads[-1].start()

    def _forward(self, near):
        host, _, port = harness.wait_until(lambda: self.target).rpartition(":")
        with near, contextlib.suppress(OSError), socket.create_connection((host, port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                if source is near and len(self._first_bytes[near]) < 4096:
                    self._first_bytes[near] += data
                (far if source is near else near).sendall(data)
        del self._first_bytes[near]


class Cable:
    """A veth pair between two machines. `near` and `far` are the wrappers that run a command on
    each machine."""

    NEAR, FAR = "192.0.2.1", "192.0.2.2"

    def __init__(self, near, far):
        self.near, self.far = namespace.wrapper(near), namespace.wrapper(far)
        _ip(self.near, f"link add cable type veth peer name cable netns {far}")
        for machine, host in ((self.near, self.NEAR), (self.far, self.FAR)):
            _ip(machine, f"address add {host}/24 dev cable")
            _ip(machine, "link set cable up")
            _ip(machine, "link set lo up")

    def cut(self):
        """Make packets vanish in both directions, without telling any connection."""
        for machine, host in ((self.near, self.FAR), (self.far, self.NEAR)):
            _ip(machine, f"neighbour replace {host} lladdr 02:00:00:00:00:99 dev cable")

    def mend(self):
        for machine, host in ((self.near, self.FAR), (self.far, self.NEAR)):
            _ip(machine, f"neighbour delete {host} dev cable")


def _ip(machine, command):
    result = harness.run(*machine, "ip", *command.split())
    assert result.returncode == 0, result.stderr


@contextlib.contextmanager
def two_machines():
    with namespace.private_machine() as near:
        keep_namespace = [
            *namespace.wrapper(near),
            "unshare",
            "--net",
            "sh",
            "-c",
            "echo && exec cat",
        ]
        with subprocess.Popen(keep_namespace, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far:
            assert far.stdout.readline()
            yield Cable(near, far.pid)
