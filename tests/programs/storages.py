"""Checkpoint storages that a test can break: a folder, and a prefix in SeaweedFS behind a proxy."""

import contextlib
import http.client
import http.server
import json
import os
import re
import socket
import subprocess
import threading
import uuid
from pathlib import Path

import pytest

from harness import DEADLINE_SECONDS, require, run, unavailable, wait_until
from programs.state import offline, succeed

ACCESS_KEY, SECRET_KEY = "STEPWELLTESTACCESSKEY", "stepwell/test+secret/key"


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def serving(command, folder, port):
    log = folder / "log"

    def listening():
        assert server.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        wait_until(listening)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


# For a test of `any_storage` whose subject does not depend on the kind of storage. A bucket is many
# times slower than a folder, so only the long run repeats the test on one.
bucket_is_long = pytest.mark.parametrize(
    "any_storage", ["folder", pytest.param("bucket", marks=pytest.mark.long)], indirect=True
)


class S3:
    def __init__(self, endpoint):
        self.env = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": ACCESS_KEY}
        self.env["AWS_SECRET_ACCESS_KEY"] = SECRET_KEY
        self.keys = {"type": "s3", "bucket": "bucket", "endpoint_url": endpoint}
        self.keys |= {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}

    def rclone(self, *arguments):
        env = {"RCLONE_CONFIG": os.devnull, "RCLONE_S3_ENV_AUTH": "true"}
        env |= {"RCLONE_S3_PROVIDER": "Other", "RCLONE_S3_ENDPOINT": self.keys["endpoint_url"]}
        return succeed(run("rclone", *arguments, env=self.env | env))


@contextlib.contextmanager
def serving_s3(folder):
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    flags = [f"-{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [require("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.raftHashicorp", "-volume.max=100"]
    command += ["-s3", "-s3.config=identities.json", "-s3.port.iceberg=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    with serving(command, folder, ports["-s3.port"]) as endpoint:
        store = S3(endpoint)
        store.rclone("mkdir", ":s3:bucket")
        yield store


@contextlib.contextmanager
def stalling(pid, call, path, log):
    """Makes strace stall any thread that makes that system call on that file, as a slow disk would.

    Yields a function that waits until a thread has stalled.
    """
    calls = f"/^{call}"
    command = [require("strace"), "-f", "-p", str(pid), "-P", path, "-e", calls]
    command += ["-e", f"inject={calls}:delay_enter={2 * DEADLINE_SECONDS}s"]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as tracer:
        try:
            if "attached" not in wait_until(log.read_text):
                unavailable(f"strace cannot attach here: {log.read_text()}")
            yield lambda: wait_until(lambda: re.search(rf"\] {call}", log.read_text()))
        finally:
            tracer.kill()


class Storage:
    """A checkpoint storage. `value` is the argument of --checkpoint-storage."""

    value: str

    @property
    def flags(self):
        return ["--checkpoint-storage", self.value]

    def cli(self, *arguments):
        return offline(self.value, *arguments)

    def listed(self):
        return json.loads(succeed(self.cli("checkpoint", "list", "--json")))

    def steps(self):
        return [each["step"] for each in self.listed()]


class Folder(Storage):
    def __init__(self, parent):
        self.path = parent / "saved work"
        self.value = str(self.path)

    @contextlib.contextmanager
    def outage(self):
        """Every operation fails, since a file is where the folder was."""
        away = self.path.rename(self.path.with_name("away"))
        self.path.touch()
        yield
        self.path.unlink()
        away.rename(self.path)

    def hang(self, pid):
        """That shard's next listing of the job does not return."""
        return stalling(pid, "open", self.path / "default", self.path.with_name("strace.log"))

    def flip_a_bit(self, checkpoint):
        _flip(Path(checkpoint["location"]) / "shard-0.safetensors")


def _flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        bucket = self.server.bucket
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, data = bucket.refusal(self), [("Content-Length", "0")], b""
        if not status:
            with contextlib.closing(http.client.HTTPConnection(bucket.origin)) as origin:
                origin.request(self.command, self.path, body, dict(self.headers))
                answer = origin.getresponse()
                status, headers, data = answer.status, answer.getheaders(), answer.read()
        self.send_response_only(status)
        for name, value in headers:
            is_framing = name.lower() in ("content-length", "transfer-encoding")
            if self.command == "HEAD" or not is_framing:
                self.send_header(name, bucket.rewrite(self, name, value))
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class _Proxy(http.server.ThreadingHTTPServer):
    def handle_error(self, *_):
        """An rclone that has been given up on has closed its connection."""


class Bucket(Storage):
    """A prefix in S3, behind a proxy. The proxy calls `refusal(request)`, which may delay the
    request, or return a status to answer it with."""

    def __init__(self, s3, parent):
        self.origin = s3.keys["endpoint_url"].removeprefix("http://")
        self.refusal = lambda _: None
        self.rewrite = lambda _request, _name, value: value
        self._s3, self._parent = s3, parent
        self._proxy = _Proxy(("127.0.0.1", 0), _Forwarder)
        self._proxy.bucket = self
        threading.Thread(target=self._proxy.serve_forever, args=(0.01,), daemon=True).start()
        keys = s3.keys | {"prefix": str(uuid.uuid4())}
        keys["endpoint_url"] = f"http://127.0.0.1:{self._proxy.server_port}"
        self.value = str(parent / "bucket.json")
        Path(self.value).write_text(json.dumps(keys))

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()

    @contextlib.contextmanager
    def refusing(self, refusal):
        self.refusal = refusal
        yield
        self.refusal = lambda _: None

    def outage(self):
        """Every request gets a 403, since rclone would retry a 503 for several seconds."""
        return self.refusing(lambda _: 403)

    @contextlib.contextmanager
    def hang(self, _pid):
        """The next request is not answered."""
        stuck, released = threading.Event(), threading.Event()

        def stall_once(_):
            if not stuck.is_set():
                stuck.set()
                released.wait(2 * DEADLINE_SECONDS)

        with self.refusing(stall_once):
            try:
                yield lambda: wait_until(stuck.is_set)
            finally:
                released.set()

    def flip_a_bit(self, checkpoint):
        remote = checkpoint["location"].replace("s3://", ":s3:") + "/shard-0.safetensors"
        local = self._parent / "object"
        self._s3.rclone("copyto", remote, local)
        _flip(local)
        self._s3.rclone("copyto", "--ignore-times", local, remote)
