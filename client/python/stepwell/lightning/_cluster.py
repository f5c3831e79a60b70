"""What a fit needs of Stepwell's programs: shards on this machine, and the deletion of a job."""

import contextlib
import os
import selectors
import subprocess
from collections.abc import Iterator, Sequence

from stepwell import _library
from stepwell._errors import Error, Timeout, Unavailable

_GREETING = "listening on "
_START_SECONDS = 60
_STOP_SECONDS = 10

# The rest would give a shard a place in another cluster, or a state that outlasts the fit.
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
            # Out of reach of the terminal's Ctrl-C, after which a callback may yet save the state.
            start_new_session=True,
        )
        self._processes.append(process)

    def _await_address(self, shard: int) -> str:
        output = self._processes[shard].stdout
        assert output is not None
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            if not selector.select(_START_SECONDS):
                raise Timeout(
                    f"local shard {shard} was not listening after {_START_SECONDS} seconds; see "
                    "its log on stderr"
                )
        line: str = output.readline()
        if not line.startswith(_GREETING):
            raise Unavailable(
                f"local shard {shard} ended before it was listening; see its log on stderr"
            )
        return line.removeprefix(_GREETING).strip()

    def stop(self) -> None:
        """End the shards and wait for them, so that their devices' memory is free on return."""
        for process in reversed(self._processes):
            process.terminate()
        while self._processes:
            with self._processes.pop() as process:
                try:
                    process.wait(_STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()


@contextlib.contextmanager
def without_credentials() -> Iterator[None]:
    """Hide those of a cluster from a trainer that is being made. Local shards serve no TLS."""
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
    """Look where the library looks for a private shard's server."""
    folder = _library.find().resolve().parent
    for place in (folder.parent, folder.parent.parent):
        if os.access(program := place / "bin" / name, os.X_OK):
            return str(program)
    raise Unavailable(f"there is no {name} in {folder.parent / 'bin'}; install Stepwell again")
