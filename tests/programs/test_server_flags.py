"""stepwell-server's flags, and how it starts and stops."""

import re
import socket

import pytest

from harness import SERVER, Server, run, wait_until

pytestmark = pytest.mark.native

# Should a refusal ever go missing, the server must still keep off the default port.
ANY_PORT = {"STEPWELL_LISTEN": "127.0.0.1:0"}


def test_help_gives_every_flag_with_its_variable():
    result = run(SERVER, "--help", env=ANY_PORT)
    assert result.returncode == 0
    flags = dict(re.findall(r"^  --([a-z-]+).*\[(STEPWELL_\w+)\]", result.stdout, re.MULTILINE))
    assert flags.keys() >= {"listen", "advertise", "shard", "shards", "lead", "device", "insecure"}
    assert flags["owner-pid"] == "STEPWELL_OWNER_PID"


def test_version():
    result = run(SERVER, "--version", env=ANY_PORT)
    assert result.returncode == 0
    assert re.fullmatch(r"stepwell-server \d+\.\d+\.\d+\n", result.stdout)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--shrads 2", ['"--shrads"', "--help"]),
        ("--shards 0", ["--shards", '"0"', "from 1 to 1024"]),
        ("--shard 2 --shards 2", ["--shard 2", "--shards 2"]),
        ("--shard 1 --shards 2", ["shard 1", "--lead"]),
        ("--lead localhost", ["--lead", '"localhost"', "HOST:PORT"]),
        ("--lead 127.0.0.1:0", ["--lead", "port 0"]),
        ("--lease 0.4", ["--lease", '"0.4"', "0.5"]),
        ("--threads", ["--threads needs a value"]),
        ("--listen 192.0.2.1:0", ["192.0.2.1:0", "--insecure"]),
        ("--advertise 0.0.0.0:1", ["--advertise 0.0.0.0:1"]),
    ],
)
def test_a_bad_flag_is_named(flags, words):
    result = run(SERVER, *flags.split(), env=ANY_PORT)
    assert (result.returncode, result.stdout) == (2, "")
    assert all(word in result.stderr for word in words), result.stderr


def test_a_bad_variable_is_named():
    result = run(SERVER, env={**ANY_PORT, "STEPWELL_THREADS": "many"})
    assert result.returncode == 2
    assert 'STEPWELL_THREADS: "many"' in result.stderr


def test_an_unknown_device_is_named():
    result = run(SERVER, "--device", "abacus", env=ANY_PORT)
    assert result.returncode in (1, 2)
    assert "abacus" in result.stderr


def test_a_port_in_use_is_named(cluster):
    first = cluster()
    result = run(SERVER, "--listen", first.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert first.address in result.stderr
    assert "in use" in result.stderr
    assert first.status()["shards"][0]["connected"]


def test_variables_stand_in_for_flags(cluster):
    env = {"STEPWELL_THREADS": "3", "STEPWELL_DEVICE": "cpu", "STEPWELL_SHARDS": ""}
    (shard,) = cluster(env=env).status()["shards"]
    assert "3 threads" in shard["device"]


def test_a_shard_gives_the_lead_what_advertise_says(cluster, spawn):
    shards = cluster(2)
    shards.processes[1].kill()
    wait_until(lambda: not shards.status()["shards"][1]["connected"])
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"127.0.0.1:{proxy.getsockname()[1]}"
        place = ("--shard=1", "--shards=2", "--lead", shards.address)
        spawn(SERVER, *place, "--advertise", address, env=ANY_PORT)
        wait_until(lambda: shards.status()["shards"][1]["connected"])
        assert shards.status()["shards"][1]["address"] == address


def test_the_first_line_gives_the_real_port_whatever_is_advertised(cluster):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"127.0.0.1:{proxy.getsockname()[1]}"
        lead = cluster(flags=["--advertise", address])
        assert lead.address != address
        assert lead.status()["shards"][0]["address"] == address


def test_each_shard_advertises_the_port_that_it_got(cluster):
    shards = cluster(3)
    advertised = [shard["address"] for shard in shards.status()["shards"]]
    assert advertised == [server.address for server in shards.processes]


def test_the_lead_ignores_lead(cluster):
    with socket.create_server(("127.0.0.1", 0)) as other:
        lead = cluster(flags=["--lead", f"127.0.0.1:{other.getsockname()[1]}"])
        assert lead.status()["shards"][0]["connected"]


def test_it_exits_if_its_owner_is_not_its_parent(spawn, tmp_path):
    stranger = spawn("cat")
    server = Server([SERVER, "--owner-pid", str(stranger.pid)], ANY_PORT, tmp_path / "server")
    try:
        wait_until(lambda: server.poll() is not None)
    finally:
        assert server.stop() is None


def test_a_tuning_log_on_a_full_disk_is_refused():
    result = run(SERVER, "--listen", "127.0.0.1:0", "--tuning-log", "/dev/full")
    assert result.returncode == 1
    assert "cannot write --tuning-log /dev/full: No space left on device" in result.stderr
