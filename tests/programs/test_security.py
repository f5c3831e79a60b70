"""TLS, tokens and roles, with real grpcurl, a stock client and the C example."""

import json
import re
from pathlib import Path

import grpc
import pytest

from harness import CLI, DEADLINE_SECONDS, SERVER, Server, require, run, wait_until
from programs.credentials import SERVER_NAME, Secrets

pytestmark = pytest.mark.native

Code = grpc.StatusCode
REFUSALS = {Code.UNAUTHENTICATED, Code.PERMISSION_DENIED}
READING = re.compile(r"grpc\..*|.*/(Get\w+|List\w+|ReadTensor|Consolidate|VerifyCheckpoints)")


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    return Secrets(tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="module")
def shards(lasting_cluster, secrets, train):
    flags = [*secrets.flags(), "--probe-listen", "127.0.0.1:0"]
    started = lasting_cluster(2, flags=flags, caller_env=secrets.env())
    train(started)
    return started


@pytest.fixture(scope="module")
def call(shards, secrets):
    """`call(method, role, request)` sends one message, and returns the code that ends the call."""
    trust = grpc.ssl_channel_credentials(Path(secrets["ca.crt"]).read_bytes())
    options = [("grpc.ssl_target_name_override", SERVER_NAME)]
    with grpc.secure_channel(shards.address, trust, options) as channel:

        def send(method, role, request):
            headers = [("authorization", f"Bearer {secrets.tokens[role]}")] if role else []
            stream = channel.stream_stream(f"/{method}")
            answers = stream(iter([request]), metadata=headers, timeout=DEADLINE_SECONDS)
            try:
                next(answers, None)
            except grpc.RpcError as error:
                return error.code()
            answers.cancel()
            return Code.OK

        yield send


def grpcurl(shards, secrets, *arguments, flags=()):
    trust = ("-cacert", secrets["ca.crt"], "-authority", SERVER_NAME)
    token = ("-expand-headers", "-H", "authorization: Bearer ${TOKEN}")
    command = (require("grpcurl"), *trust, *token, *flags, shards.address, *arguments)
    result = run(*command, env={"TOKEN": secrets.tokens["reader"]})
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_grpcurl_reads_over_tls_with_a_read_only_token(shards, secrets):
    status = json.loads(grpcurl(shards, secrets, "stepwell.v1.State/GetStatus"))
    assert status["jobs"][0]["step"] == "3"
    assert '"elements"' in grpcurl(shards, secrets, "stepwell.v1.State/Consolidate")


def test_every_method_that_reflection_lists_is_guarded(shards, secrets, call, stubs):
    methods = [
        "/".join(method.rsplit(".", 1))
        for service in grpcurl(shards, secrets, "list").split()
        for method in grpcurl(shards, secrets, "list", service).split()
    ]
    assert len(methods) >= 17
    frame = stubs.training_pb2.Frame
    writing_frames = {
        "Control": frame(join={}).SerializeToString(),
        "Exchange": frame(attach={}).SerializeToString(),
    }
    for method in methods:
        # A DeleteJob that got through would find no job of this name.
        request = writing_frames.get(method.split("/")[1], b"\x0a\x01?")
        assert call(method, None, request) == Code.UNAUTHENTICATED, method
        assert call(method, "stranger", request) == Code.UNAUTHENTICATED, method
        if READING.fullmatch(method):
            assert call(method, "reader", request) not in REFUSALS, method
        else:
            assert call(method, "reader", request) == Code.PERMISSION_DENIED, method
    assert call("stepwell.v1.Cluster/Follow", "trainer", b"") == Code.PERMISSION_DENIED
    assert shards.job()["step"] == 3


def test_a_read_only_token_may_pin_a_snapshot_but_neither_upload_nor_renew_a_lease(call, stubs):
    def code(method, **body):
        frame = stubs.training_pb2.Frame(**body).SerializeToString()
        return call(f"stepwell.v1.Training/{method}", "reader", frame)

    assert code("Control", pin_snapshot={"protocol": 1, "job": "absent"}) == Code.NOT_FOUND
    assert code("Control", renew_lease={"member": 1}) == Code.PERMISSION_DENIED
    assert code("Exchange", upload={"ticket": 1}) == Code.PERMISSION_DENIED


@pytest.mark.parametrize(
    ("role", "words"),
    [(None, "STEPWELL_TOKEN_FILE"), ("stranger", "not one of"), ("reader", "read-only")],
)
def test_a_trainer_without_its_token_is_told_at_once(shards, secrets, example, role, words):
    result = run(example, env={**secrets.env(role), "STEPWELL_ADDRESS": shards.address})
    assert result.returncode != 0
    assert words in result.stderr
    secrets.assert_hidden_in(result.stderr)


def test_neither_plain_text_nor_a_wrong_authority_gets_an_answer(shards, secrets):
    wrong = {**secrets.env(), "STEPWELL_TLS_CA": secrets["other-ca.crt"]}
    for env in ({"STEPWELL_TOKEN_FILE": secrets["trainer"]}, wrong):
        result = run(CLI, "status", "--address", shards.address, env=env)
        assert result.returncode != 0
        assert "cannot reach" in result.stderr


def test_the_probes_port_serves_health_and_nothing_else(shards):
    with grpc.insecure_channel(shards.processes[0].announced("probes")) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check(b"", timeout=DEADLINE_SECONDS) == b"\x08\x01"
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/stepwell.v1.State/GetStatus")(b"", timeout=DEADLINE_SECONDS)
    assert caught.value.code() == Code.UNIMPLEMENTED


def test_no_secret_is_in_a_log_a_status_or_the_list_of_processes(shards, secrets):
    listed = [Path(f"/proc/{each.pid}/cmdline").read_text() for each in shards.processes]
    secrets.assert_hidden_in("".join([shards.logs(), json.dumps(shards.status()), *listed]))


def test_mutual_tls_admits_only_the_authoritys_certificates(cluster, secrets, train):
    flags = [*secrets.tls_flags(), "--tls-mutual"]
    started = cluster(2, flags=flags, caller_env=secrets.env(None, "caller"))
    train(started)
    assert started.job()["step"] == 3
    for certificate in (None, "impostor"):
        result = run(
            CLI, "status", "--address", started.address, env=secrets.env(None, certificate)
        )
        assert result.returncode != 0


def test_a_shard_with_the_wrong_token_stops_and_says_why(shards, secrets):
    place = ("--shard", "1", "--shards", "2", "--lead", shards.address, "--listen", "127.0.0.1:0")
    result = run(SERVER, *place, *secrets.flags(), "--shard-token-file", secrets["stranger"])
    assert result.returncode == 1
    assert "not one of this cluster's" in result.stderr


def test_a_shard_that_expects_another_name_of_the_lead_says_why_it_waits(shards, secrets, tmp_path):
    place = ("--shard", "1", "--shards", "2", "--lead", shards.address, "--listen", "127.0.0.1:0")
    command = [SERVER, *place, *secrets.flags(), "--tls-server-name", "another.test"]
    shard = Server(command, {}, tmp_path / "shard")
    try:
        wait_until(
            lambda: re.search(r"cannot reach the lead .*another\.test is not in", shard.log())
        )
    finally:
        assert shard.stop() is None


def test_files_as_windows_saves_them_work_and_any_listed_token_does(cluster, tmp_path, train):
    saved = Secrets(tmp_path)
    for path in tmp_path.iterdir():
        text = path.read_text()
        if path.name == "trainer":
            text = f"# until March\n{saved.tokens['stranger']}\n\n  {text}\n"
        path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (tmp_path / "bare").write_text(saved.tokens["trainer"])
    started = cluster(2, flags=saved.flags(), caller_env=saved.env())
    train(started)
    started.caller_env = saved.env("bare")
    assert wait_until(started.job)["step"] == 3


def test_a_local_cluster_ignores_another_clusters_credentials(secrets, example):
    result = run(CLI, "local", "--shards", "2", "--", example, "--steps", "2", env=secrets.env())
    assert result.returncode == 0, result.stderr
    assert run(example, "--steps", "2", env=secrets.env()).returncode == 0


def test_bad_credentials_are_refused_by_name_and_never_shown(secrets, tmp_path):
    (short := tmp_path / "short").write_text("hunter2\n")
    (wide := tmp_path / "wide").write_text(secrets.tokens["trainer"], encoding="utf-16")
    cert, key = ("--tls-cert", secrets["shard.crt"]), ("--tls-key", secrets["shard.key"])
    cases = [
        (("--token-file", short), "16 to 1023"),
        (("--shard-token-file", tmp_path / "absent"), "cannot read the --shard-token-file"),
        (("--token-file", wide), "UTF-16"),
        (("--token-file", secrets.tokens["trainer"]), "not what it holds"),
        (("--token-file", secrets["trainer"], "--read-token-file", secrets["trainer"]), "common"),
        (("--read-token-file", secrets["reader"]), "give --token-file too"),
        (("--token-file", secrets["trainer"], "--shards", "2"), "--shard-token-file"),
        (cert, "go together"),
        ((*cert, "--tls-key", secrets["shard.crt"]), "PRIVATE KEY"),
        ((*cert, "--tls-key", secrets["caller.key"]), "not the key of"),
        ((*cert, *key, "--tls-mutual"), "--tls-ca"),
        ((*cert, *key, "--listen", "0.0.0.0:0"), "--insecure"),
        (("--token-file", secrets["trainer"], "--listen", "0.0.0.0:0"), "--insecure"),
    ]
    for flags, words in cases:
        result = run(SERVER, "--listen", "127.0.0.1:0", *flags)
        assert result.returncode != 0
        assert words in result.stderr
        assert "hunter2" not in result.stderr
        secrets.assert_hidden_in(result.stderr)
