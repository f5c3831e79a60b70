"""Runs Stepwell's programs for a framework: to start shards on this machine, or to delete a job."""

import contextlib
import os
import selectors
import subprocess
from collections.abc import Iterator, Sequence

import torch

from stepwell import _library
from stepwell._errors import Error, Timeout, Unavailable

_LISTENING_PREFIX = "listening on "
_START_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 10

# The only variables that a local shard inherits. Any other could make it join another cluster, or
# give it a state that outlasts the run.
_SHARD_SETTINGS = ("STEPWELL_THREADS", "STEPWELL_LEASE")
_CREDENTIALS = ("STEPWELL_TLS_", "STEPWELL_TOKEN_FILE")


class LocalShards:
    """A shard on each device, on loopback. They end with this process, however it ends."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.address = ""
        self._processes: list[subprocess.Popen[str]] = []
        try:
            for shard, device in enumerate(devices):
                self._start(f"--shard={shard}", f"--shards={len(devices)}", f"--device={device}")
                self.address = self.address or self._await_address(0)
            for shard in range(1, len(devices)):
                self._await_address(shard)
        except BaseException:
            self.stop()
            raise

    def _start(self, *flags: str) -> None:
        lead = [f"--lead={self.address}"] if self.address else []
        owner = f"--owner-pid={os.getpid()}"
        process = subprocess.Popen(
            [_find_program("stepwell-server"), "--listen=127.0.0.1:0", owner, *lead, *flags],
            env={
                name: value
                for name, value in os.environ.items()
                if name in _SHARD_SETTINGS or not name.startswith("STEPWELL_")
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            # A session of its own keeps the terminal's Ctrl-C from the shard, since a callback may
            # yet save the state after that.
            start_new_session=True,
        )
        self._processes.append(process)

    def _await_address(self, shard: int) -> str:
        """Wait until a shard is listening, and return the address that it prints."""
        output = self._processes[shard].stdout
        assert output is not None
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            if not selector.select(_START_TIMEOUT_SECONDS):
                raise Timeout(
                    f"local shard {shard} was not listening after {_START_TIMEOUT_SECONDS} "
                    "seconds; see its log on stderr"
                )
        line: str = output.readline()
        if not line.startswith(_LISTENING_PREFIX):
            raise Unavailable(
                f"local shard {shard} ended before it was listening; see its log on stderr"
            )
        return line.removeprefix(_LISTENING_PREFIX).strip()

    def stop(self) -> None:
        """End the shards and wait for them, so that their devices' memory is free on return."""
        for process in reversed(self._processes):
            process.terminate()
        while self._processes:
            with self._processes.pop() as process:
                try:
                    process.wait(_STOP_TIMEOUT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()


def choose_shard_devices(trainer_devices: Sequence[torch.device]) -> list[str]:
    """Return each shard's device. One shard can use all the cores, so only GPUs get one each."""
    chosen = os.environ.get("STEPWELL_DEVICE") or "auto"
    if chosen != "auto":
        return [chosen]
    gpus = (str(device) for device in trainer_devices if device.type == "cuda")
    return list(dict.fromkeys(gpus)) or ["cpu"]


@contextlib.contextmanager
def without_credentials() -> Iterator[None]:
    """Hide a cluster's credentials while a trainer is made, since local shards serve no TLS."""
    names = [name for name in os.environ if name.startswith(_CREDENTIALS)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def delete_job(address: str, job: str, *, force: bool) -> None:
    """Free a job. Without `force`, one that has trainers is refused."""
    command = [_find_program("stepwell"), "delete", f"--address={address}", f"--job={job}"]
    result = subprocess.run(
        [*command, "--force"] if force else command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        raise Error(f"cannot delete job {job!r} at {address}: {result.stderr.strip()}")


def _find_program(name: str) -> str:
    """Return a program's path, from where the library looks for a private shard's server."""
    folder = _library.find().resolve().parent
    for place in (folder.parent, folder.parent.parent):
        if os.access(program := place / "bin" / name, os.X_OK):
            return str(program)
    raise Unavailable(f"there is no {name} in {folder.parent / 'bin'}; install Stepwell again")
