"""Checkpoints in object stores on loopback: SeaweedFS for S3, and an emulator for GCS.

Azure has only a server that notes each request and refuses it.
"""

import base64
import hmac
import http.server
import json
import os
import re
import signal
import socket
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from gpu.reference_state import assert_same, state_at
from harness import BUILD, CLI, DEADLINE_SECONDS, SERVER, require, run
from programs.state import checkpoints, crash, offline
from programs.storages import ACCESS_KEY, S3, SECRET_KEY, free_ports, serving

pytestmark = pytest.mark.usefixtures("no_outside_credentials")

AZURE_KEY = base64.b64encode(SECRET_KEY.encode()).decode()
SIGNATURE = "c3RlcHdlbGwgc2lnbmF0dXJl"

# The emulator serves one request at a time unless it is patched, and a reader has several open.
GCS_EMULATOR = """
import http.server, sys
from gcp_storage_emulator.__main__ import main
http.server.HTTPServer = http.server.ThreadingHTTPServer
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    """Starts the emulator, and gives the variables that point a client at it."""
    (port,) = free_ports(1)
    command = [sys.executable, "-c", GCS_EMULATOR, "start", "--host=127.0.0.1", f"--port={port}"]
    command += ["--in-memory", "--default-bucket=bucket"]
    with serving(command, tmp_path_factory.mktemp("gcs"), port) as endpoint:
        yield {"STORAGE_EMULATOR_HOST": endpoint}


@pytest.fixture
def keys_file(tmp_path):
    def write(**keys):
        path = tmp_path / "experiment.json"
        path.write_text(json.dumps({"name": "experiment", "checkpoint_storage": keys}))
        return str(path)

    return write


@pytest.fixture
def rclone_arguments(tmp_path, monkeypatch):
    """A file that gets the arguments of every rclone from here on."""
    folder, log = tmp_path / "bin", tmp_path / "arguments"
    folder.mkdir()
    (folder / "rclone").write_text(
        f"#!/bin/sh\necho \"$@\" >>'{log}'\nexec '{require('rclone')}' \"$@\"\n"
    )
    (folder / "rclone").chmod(0o700)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return log


def save_with_losses(trainers, losses):
    for loss in losses:
        trainers.train(1)
        trainers.set_progress(metrics={"loss": loss}, extra=b"scheduler")
        trainers.save()


def test_a_job_is_saved_pruned_and_resumed_in_s3_with_no_secret_shown(
    s3, cluster, new_trainers, client, keys_file, rclone_arguments, tmp_path
):
    (tmp_path / "notes.txt").write_text("not Stepwell's")
    s3.rclone("copy", tmp_path / "notes.txt", ":s3:bucket/team/run/default/00000001")
    first = cluster(2, flags=["--checkpoint-storage", keys_file(**s3.keys, prefix="team/run")])
    save_with_losses(new_trainers(first), [0.2, 0.3, 0.4, 0.5])
    shown = [Path(f"/proc/{server.pid}/cmdline").read_text() for server in first.processes]
    shown += [json.dumps(first.status())]
    crash(first)

    files = (
        "extra.bin",
        "finished",
        "manifest.json",
        "shard-0.safetensors",
        "shard-1.safetensors",
        "tensors.jsonl",
    )
    objects = s3.rclone("lsf", "-R", "--files-only", ":s3:bucket/team/run/default")
    assert sorted(re.sub(r"-[0-9a-f]{16}/", "/", objects).split()) == [
        "00000001/notes.txt",
        *(
            f"{kept:08}/{file}"
            for kept in (2, 4, 5)
            for file in (f"begun-at-step-{kept - 1}", *files)
        ),
    ]

    second = cluster(flags=["--checkpoint-storage", "s3://bucket/team/run"], env=s3.env)
    trainers = new_trainers(second, resume=True)
    assert trainers.progress()["extra"] == b"scheduler"
    trainers.train(2)
    assert_same(client(second).consolidate(), state_at(6))
    shown += [first.logs(), second.logs(), rclone_arguments.read_text()]
    assert "rcat" in shown[-1]
    assert not [text for text in shown if SECRET_KEY in text or ACCESS_KEY in text]
    crash(second)


def test_a_wrong_key_stops_the_server_at_start_up(s3, keys_file):
    storage = keys_file(**s3.keys | {"secret_key": SECRET_KEY + "wrong"})
    result = run(SERVER, "--listen", "127.0.0.1:0", "--checkpoint-storage", storage)
    assert result.returncode != 0
    assert "cannot write s3://bucket/.probe-" in result.stderr
    assert "SignatureDoesNotMatch" in result.stderr
    assert SECRET_KEY not in result.stderr


def test_a_bucket_whose_etags_are_no_checksums_can_be_saved_to(bucket, cluster, new_trainers):
    """ETags are not checksums under KMS encryption."""

    def rewrite(request, name, value):
        is_objects = name.lower() == "etag" and request.command == "HEAD"
        return f'"{"0" * 32}-1"' if is_objects else value

    bucket.rewrite = rewrite
    shard = cluster(flags=bucket.flags)
    trainer = new_trainers(shard)
    trainer.train(1)
    assert trainer.save() == 1
    crash(shard)


def test_a_missing_bucket_is_not_taken_for_an_empty_one(s3):
    result = offline("s3://absent", "checkpoint", "list", env=s3.env)
    assert result.returncode != 0
    assert "cannot list s3://absent" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_rclone_ends_with_a_command_that_waits_for_a_silent_store(spawn, number):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(DEADLINE_SECONDS)
        env = S3(f"http://127.0.0.1:{listener.getsockname()[1]}").env
        command = [CLI, "checkpoint", "list", "--checkpoint-storage", "s3://bucket"]
        process = spawn("env", "--default-signal", *command, "--timeout", "600", env=env)
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as request:
            connection.settimeout(DEADLINE_SECONDS / 2)  # less than rclone's own timeout
            assert request.readline().startswith(b"GET /bucket")
            process.send_signal(number)
            assert request.read().endswith(b"\r\n\r\n")


def check_bucket(scheme, env):
    result = run(BUILD / "tests" / "bucket_check", f"{scheme}://bucket/{uuid.uuid4()}", env=env)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.long
def test_large_cancelled_and_orphaned_uploads_in_s3(s3):
    check_bucket("s3", s3.env)


@pytest.mark.long
def test_large_cancelled_and_orphaned_uploads_in_gcs(gcs):
    check_bucket("gs", gcs)


@pytest.mark.long
def test_a_job_is_saved_pruned_and_resumed_in_gcs(gcs, cluster, new_trainers, client, keys_file):
    storage = keys_file(type="gcs", bucket="bucket", prefix="run")
    first = cluster(2, flags=["--checkpoint-storage", storage], env=gcs)
    save_with_losses(new_trainers(first), [0.2, 0.3, 0.4])
    crash(first)
    second = cluster(3, flags=["--checkpoint-storage", "gs://bucket/run"], env=gcs)
    assert [each["id"] for each in checkpoints(second)] == [1, 2, 3]
    new_trainers(second, resume=True).train(2)
    assert_same(client(second).consolidate(), state_at(5))
    crash(second)


@pytest.fixture
def azure():
    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append((self.path, self.headers))
            self.send_error(403, "Refused")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def shared_key_signature(target, headers):
    """Return Azure's Shared Key signature of a GET with no body."""
    path, _, query = target.partition("?")
    lines = ["GET", *[""] * 11]
    lines += sorted(f"{k.lower()}:{v}" for k, v in headers.items() if k.lower().startswith("x-ms-"))
    lines += [f"/account{path}", *(f"{k}:{v}" for k, v in sorted(parse_qsl(query, True)))]
    digest = hmac.digest(SECRET_KEY.encode(), "\n".join(lines).encode(), "sha256")
    return base64.b64encode(digest).decode()


@pytest.mark.parametrize("secret", ["key", "signature"])
@pytest.mark.parametrize("form", ["connection_string", "account_url"])
def test_azures_credentials_reach_its_endpoint_and_no_message(azure, keys_file, form, secret):
    url = f"http://127.0.0.1:{azure.server_port}/account"
    credential = AZURE_KEY if secret == "key" else f"sv=2022-11-02&sig={SIGNATURE}"
    field = "AccountKey" if secret == "key" else "SharedAccessSignature"
    keys = {"account_url": url, "credential": credential}
    if form == "connection_string":
        keys = {form: f"AccountName=account;BlobEndpoint={url};{field}={credential}"}
    result = offline(keys_file(type="azure", container="box", **keys), "checkpoint", "list")
    assert result.returncode != 0
    assert "cannot list azure://box" in result.stderr
    assert "403" in result.stderr
    assert AZURE_KEY not in result.stderr
    assert SIGNATURE not in result.stderr
    target, headers = azure.requests[0]
    assert target.startswith("/account/box?")
    if secret == "key":
        expected = f"SharedKey account:{shared_key_signature(target, headers)}"
        assert headers["Authorization"] == expected
    else:
        assert f"sig={SIGNATURE}" in target
