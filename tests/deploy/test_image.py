"""What can be checked of the Dockerfile and the Compose file with no container engine."""

import re
import shlex
import shutil

import pytest
import yaml

from deploy.manifests import DEPLOY
from harness import CLI, ROOT, SERVER, require, run, wait_until
from harness import Server as Process

DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
BUILD_PACKAGES, RUNTIME_PACKAGES = map(
    str.split, re.findall(r"--no-install-recommends ([^&\n]*)", DOCKERFILE)
)


@pytest.mark.long
def test_the_runtime_packages_have_every_library_that_the_programs_need():
    flags = ["--recurse", "--important", "--installed"]
    closure = set(run(require("apt-cache"), "depends", *flags, *RUNTIME_PACKAGES).stdout.split())
    needed = set(re.findall(r"(\S+) => /", run("ldd", SERVER, CLI).stdout))
    owners = run("dpkg-query", "--search", *(f"*/{library}" for library in needed)).stdout
    found = re.findall(r"(?m)^([^:]+):.*/(.*)$", owners)
    assert {library for package, library in found if package in closure} == needed


@pytest.mark.long
def test_the_build_steps_make_both_programs_from_the_files_that_are_copied(tmp_path):
    assert run("dpkg-query", "--status", *BUILD_PACKAGES).returncode == 0
    (source := tmp_path / "source").mkdir()
    for name in re.findall(r"(?m)^COPY (\w\S*) \S+$", DOCKERFILE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    steps = re.search(r"(?m)^RUN (cmake .*)", DOCKERFILE)[1]
    script = f"cd {shlex.quote(str(source))} && {steps.replace(' /', ' ../')}"
    result = run("sh", "-c", script, env={"CUDA": "OFF"}, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    for program in (SERVER, CLI):
        assert run(tmp_path / "stepwell" / "bin" / program.name, "--version").returncode == 0


def test_the_compose_files_shards_make_a_cluster(tmp_path, machine):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    shards = [
        Process([*machine, SERVER, *each["command"]], each["environment"], tmp_path / name)
        for name, each in services.items()
    ]
    try:
        wait_until(lambda: "2 of 2 are up" in shards[0].log())
        assert run(*machine, CLI, "status").returncode == 0
    finally:
        assert [shard.stop() for shard in shards] == [None, None]
