"""Hosts on one switch: a network namespace each, on a bridge, with tbf at both ends of each veth.

All of it is inside a user namespace, so it needs no privilege and has no route to anywhere else.
For links with a delay, a program takes the bridge's place, since many kernels lack netem.
"""

import contextlib
import ctypes
import math
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

# tbf counts whole Ethernet frames, and this much of each is TCP's payload.
PAYLOAD_SHARE = 1448 / 1514
# The burst holds a few of TCP's 64 KiB super-packets, which tbf would otherwise have to cut up.
QUEUE = "burst 256kb latency 50ms"


@dataclass(frozen=True)
class Host:
    address: str
    interface: str
    holder: int | None = None  # the process that keeps its namespaces alive

    def command(self, *words: str) -> list[str]:
        """Returns the command that runs `words` on this host."""
        enter = ["nsenter", f"--target={self.holder}", "--user", "--net", "--preserve-credentials"]
        return [*enter, *words] if self.holder else list(words)

    def enter(self) -> None:
        """Moves this process, which must have only one thread, into the host's namespaces."""
        if not self.holder:
            return
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("user", "net"):
            with open(f"/proc/{self.holder}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter a host's {kind} namespace")

    def configure(self, *lines: str) -> None:
        script = " && ".join(["PATH=$PATH:/usr/sbin:/sbin", *lines])
        result = subprocess.run(self.command("sh", "-c", script), capture_output=True, text=True)
        if result.returncode != 0:
            reason = result.stderr.strip()
            raise OSError(f"links need iproute2, and Linux with veth, bridge and tbf: {reason}")


LOOPBACK = Host("127.0.0.1", "lo")


def crossing_seconds(count: float, link_rate: float) -> float:
    """Returns how long `count` bytes take over one link, one way."""
    return 8 * count / (link_rate * PAYLOAD_SHARE)


@contextlib.contextmanager
def keep_namespaces(unshare: list[str]) -> Iterator[int]:
    """Yields the id of a `cat` that keeps the new namespaces alive. It ends when its input closes,
    which also happens if this process dies."""
    command = [*unshare, "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():
            reason = holder.communicate()[1].strip()
            raise OSError(f"this work needs user and network namespaces; allow them here: {reason}")
        yield holder.pid


@contextlib.contextmanager
def isolated_host() -> Iterator[Host]:
    """Yields a host that has only loopback, for programs that insist on listening everywhere."""
    with keep_namespaces(["unshare", "--map-root-user", "--net"]) as holder:
        host = Host(LOOPBACK.address, LOOPBACK.interface, holder)
        host.configure("ip link set lo up")
        yield host


def connect_to_switch(host: Host, switch: Host, number: int, bridge: str, link_rate: float) -> None:
    """Links the host to one of the switch's bridges. Its Ethernet address ends in `number`."""
    port = f"port{number}"
    switch.configure(
        f"ip link add {port} type veth peer name {host.interface} netns {host.holder}",
        f"ip link set {port} master {bridge} up",
    )
    host.configure(
        "ip link set lo up",
        f"ip address add {host.address}/24 dev {host.interface}",
        f"ip link set {host.interface} address 02:00:00:00:00:{number:02x} up",
    )
    if link_rate < math.inf:
        shape = f"root tbf rate {link_rate:.0f}bit {QUEUE}"
        switch.configure(f"tc qdisc add dev {port} {shape}")
        host.configure(f"tc qdisc add dev {host.interface} {shape}")


@contextlib.contextmanager
def delaying_switch(
    switch: Host, count: int, programs: Path, seconds: float
) -> Iterator[list[str]]:
    """Yields a bridge for each host. A frame takes `seconds` from one of them to another."""
    program = [str(programs / "stepwell-bench-switch"), str(count), str(round(1e6 * seconds))]
    with subprocess.Popen(
        switch.command(*program), stdin=PIPE, stdout=PIPE, stderr=PIPE
    ) as process:
        assert process.stdout is not None
        if not process.stdout.readline():
            reason = process.communicate()[1].decode().strip()
            raise OSError(f"links with a delay need /dev/net/tun: {reason}")
        bridges = [f"bridge{number}" for number in range(1, count + 1)]
        for number, bridge in enumerate(bridges, start=1):
            switch.configure(
                f"ip link add {bridge} up type bridge",
                f"ip link set tap{number} master {bridge} up",
            )
        yield bridges


@contextlib.contextmanager
def make_hosts(
    count: int, programs: Path, link_rate: float | None, round_trip_seconds: float = 0
) -> Iterator[list[Host]]:
    """Yields `count` hosts. With no link rate, every host is this machine's loopback."""
    if link_rate is None:
        yield [LOOPBACK] * count
        return
    with contextlib.ExitStack() as stack:
        holder = stack.enter_context(keep_namespaces(["unshare", "--map-root-user", "--net"]))
        switch = Host("", "switch", holder)
        if round_trip_seconds:
            delaying = delaying_switch(switch, count, programs, round_trip_seconds / 2)
            bridges = stack.enter_context(delaying)
        else:
            switch.configure("ip link add switch up type bridge")
            bridges = ["switch"] * count
        hosts = []
        for number, bridge in enumerate(bridges, start=1):
            holder = stack.enter_context(keep_namespaces(switch.command("unshare", "--net")))
            hosts.append(Host(f"192.0.2.{number}", "eth0", holder))
            connect_to_switch(hosts[-1], switch, number, bridge, link_rate)
        yield hosts
