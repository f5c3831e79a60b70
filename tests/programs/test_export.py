"""stepwell export, from a live job, from a checkpoint, and from the storage alone."""

import os
import pty
import re
import signal
import socket
import subprocess

import numpy as np
import pytest
import safetensors

from gpu.reference_state import MODEL, WEIGHTS, State, Tensor, state_at
from gpu.work import BUFFER
from harness import CLI, DEADLINE_SECONDS, require, run, wait_until
from programs.state import assert_exported, keep_all, offline, succeed

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return tmp_path_factory.mktemp("export") / "storage"


@pytest.fixture(scope="module")
def shards(lasting_cluster, stored):
    return lasting_cluster(3, flags=keep_all(stored))


@pytest.fixture
def job(request):
    return request.node.name


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my model.safetensors"


@pytest.fixture
def export(shards, job, output):
    return lambda *flags: shards.cli("export", "--job", job, "--output", str(output), *flags)


@pytest.fixture
def silent_address():
    """The address of a port that accepts connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_training_job_is_exported_under_all_its_names(shards, new_trainers, export, job, output):
    trainers = new_trainers(shards, trainers=2, job=job)
    trainers.train(2)
    trainers.start()
    result = export()
    trainers.stop()
    assert succeed(result).startswith(f"Exported step {assert_exported(output)} of job '{job}'")
    assert list(output.parent.iterdir()) == [output]


def test_a_checkpoint_gives_the_same_file_with_or_without_a_cluster(
    shards, stored, new_trainers, export, job, output
):
    trainers = new_trainers(shards, job=job)
    for _ in range(2):
        trainers.train(2)
        trainers.save()
    trainers.train(1)
    for choice, step in [("1", 2), ("latest", 4)]:
        succeed(export("--checkpoint", choice))
        assert assert_exported(output) == step
        through_the_lead = output.read_bytes()
        output.unlink()
        succeed(offline(stored, "export", "--output", output, "--job", job, "--checkpoint", choice))
        assert output.read_bytes() == through_the_lead

    new_trainers(shards, job="another").save()
    ambiguous = offline(stored, "export", "--output", output)
    assert (ambiguous.returncode, "--job" in ambiguous.stderr) == (1, True)
    assert "checkpoint 9 of job" in export("--checkpoint", "9").stderr
    assert assert_exported(output) == 4


def to_bfloat16(values):
    """Round to 8 significant bits by NumPy's rounding to even, independently of Stepwell's."""
    _, exponent = np.frexp(values.astype("float64"))
    unit = np.exp2(np.maximum(exponent, -125) - 8.0)
    return ((np.rint(values / unit) * unit).astype("float32").view("uint32") >> 16).astype("uint16")


@pytest.mark.filterwarnings("ignore:overflow")
def test_parameters_are_rounded_to_nearest_even_and_buffers_keep_their_types(
    shards, client, export, job, output
):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 2**-134]
    random = np.random.default_rng(0).normal(size=150_001)
    values = np.float32([*ties, -0.0, np.inf, 1e5, *random])
    kinds = {
        "float32": ("F32", values),
        "bfloat16": ("BF16", to_bfloat16(values)),
        "float16": ("F16", values.astype("float16")),
    }
    buffers = {"bool": "BOOL", "int8": "I8", "float64": "F64", "float32": "F32", "int16": "I16"}
    model = [Tensor(f"buffer {dtype}", (3,), dtype, BUFFER) for dtype in buffers]
    arrays = {(each.name, WEIGHTS): np.array([1, 0, 7], each.dtype) for each in model}
    kept = {f"buffer {n}": (code, arrays[f"buffer {n}", WEIGHTS]) for n, code in buffers.items()}
    model += [Tensor(dtype, values.shape, dtype) for dtype in kinds]
    arrays |= {(dtype, WEIGHTS): values for dtype in kinds}
    state_client = client(shards)
    state_client.restore(state_client.split(State(1, {}, arrays), model, job))

    for dtype in (None, *kinds):
        result = export(*(["--dtype", dtype] if dtype else []))
        succeed(result)
        assert ("became infinite" in result.stderr) == (dtype in (None, "float16"))
        expected = {**kept, **{own: kinds[dtype or own] for own in kinds}}
        found = dict(safetensors.deserialize(output.read_bytes()))
        assert set(found) == set(expected)
        for name, (code, array) in expected.items():
            same = bytes(found[name]["data"]) == array.tobytes()
            assert (found[name]["dtype"], same) == (code, True), (dtype, name)


def test_a_tensor_with_no_weights_is_named(shards, stored, new_trainers, export, job, output):
    new_trainers(shards, job=job, unsent=["frozen"]).save()
    for result in (export(), offline(stored, "export", "--output", output, "--job", job)):
        assert result.returncode == 1
        assert "no weights for 'frozen'" in result.stderr
    assert list(output.parent.iterdir()) == []


def test_a_failed_write_leaves_the_older_file_and_nothing_else(shards, client, job, output):
    state_client = client(shards)
    state_client.restore(state_client.split(state_at(1), MODEL, job))
    output.write_text("older")
    command = [CLI, "export", "--address", shards.address, "--job", job, "--output", output]
    result = run(require("prlimit"), "--fsize=20000", *command)
    assert result.returncode == 1
    assert f"cannot write {output}: File too large" in result.stderr
    assert [(file, file.read_text()) for file in output.parent.iterdir()] == [(output, "older")]

    link = output.with_name("link")
    link.symlink_to(output.name)
    succeed(run(*command[:-1], link))
    assert (link.is_symlink(), assert_exported(output)) == (True, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_behind(spawn, silent_address, output, number):
    command = [CLI, "export", "--output", output, "--address", silent_address, "--timeout", "600"]
    process = spawn("env", "--default-signal", *command)
    wait_until(lambda: list(output.parent.iterdir()))
    process.send_signal(number)
    assert process.wait(DEADLINE_SECONDS) == -number
    assert list(output.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "complaint"),
    [(".", "is a folder"), ("pipe", "not a plain file"), ("no/file", "No such file or directory")],
)
def test_a_bad_output_is_refused_before_any_call(silent_address, tmp_path, name, complaint):
    os.mkfifo(tmp_path / "pipe")
    result = run(CLI, "export", "--output", tmp_path / name, "--address", silent_address)
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["pipe"]


def test_a_terminal_gets_one_line_that_is_rewritten_and_then_erased(silent_address, output):
    ours, theirs = pty.openpty()
    command = [CLI, "export", "--output", output, "--address", silent_address, "--timeout", "2.5"]
    subprocess.run(command, stderr=theirs, timeout=DEADLINE_SECONDS, check=False)
    os.write(theirs, b"$")
    shown = b""
    while not shown.endswith(b"$"):
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    erase = rb"\r\x1b\[K"
    progress_bar = rb"(%b\[\d+ s\] waiting for the weights)+" % erase
    assert re.fullmatch(progress_bar + erase + rb"stepwell: .* did not answer .*\n\$", shown), shown
