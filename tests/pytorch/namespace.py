"""A private network and mount table, in which a test may change the machine without harm."""

import contextlib
import ctypes
import os
import subprocess

import harness

_KINDS = ("user", "mnt", "net")


@contextlib.contextmanager
def private_machine(*commands):
    """Run shell `commands` in new namespaces, with loopback alone, and yield their holder's id."""
    for tool in ("nsenter", "ip"):
        harness.require(tool)
    unshare = [harness.require("unshare"), "--map-root-user", "--mount", "--net"]
    probe = harness.run(*unshare, "true")
    if probe.returncode != 0:
        harness.unavailable(f"this machine allows no namespaces: {probe.stderr.strip()}")
    # `cat` holds the namespaces until its input closes, which the end of this process also does.
    script = " && ".join(["ip link set lo up", *commands, "echo ready", "exec cat"])
    with subprocess.Popen(
        [*unshare, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as holder:
        assert holder.stdout.readline() == "ready\n", f"this failed: {script}"
        yield holder.pid


def wrapper(holder):
    """The command that runs another in the namespaces."""
    return ["nsenter", f"--target={holder}", "--user", "--mount", "--net", "--preserve-credentials"]


def inside(holder, function, *arguments, **keywords):
    """Move this process, which must have one thread, into the namespaces and call `function`."""
    libc = ctypes.CDLL(None, use_errno=True)
    for descriptor in [os.open(f"/proc/{holder}/ns/{kind}", os.O_RDONLY) for kind in _KINDS]:
        assert libc.setns(descriptor, 0) == 0, os.strerror(ctypes.get_errno())
        os.close(descriptor)
    return function(*arguments, **keywords)
