"""The bundle stands alone in any folder, and scripts/test-gpu reports only what really ran."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import harness
from gpu import machines

BUNDLE = harness.ROOT / "scripts" / "bundle"
GPU_STAGES = ("device", "memcheck", "racecheck", "c-api", "torch", "nccl", "benchmark")
SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A bundle that was made in one folder and then moved to another."""
    machines.standin()  # A bundle needs what the stand-in does: the headers of CUDA and NCCL.
    harness.require("patchelf")
    made = tmp_path_factory.mktemp("made") / "bundle"
    result = harness.run(BUNDLE, "--from", harness.BUILD, made)
    assert result.returncode == 0, result.stderr
    assert re.search(r"is \d+ MB", result.stderr)
    return made.rename(tmp_path_factory.mktemp("target") / "another folder")


def run_test_gpu(bundle, results, python=sys.executable):
    """Run scripts/test-gpu with any GPU hidden. Return its result, and each stage's verdict."""
    env = {"PYTHON": str(python), "PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    script = bundle / "scripts" / "test-gpu"
    result = harness.run(script, results, env=env, timeout=3 * harness.DEADLINE_SECONDS)
    return result, dict(re.findall(r"^(\S+) +(passed|FAILED|skipped) ", result.stdout, re.M))


def write_program(path, body):
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_it_is_under_60_megabytes_and_says_what_it_needs(bundle):
    assert sum(file.stat().st_size for file in bundle.rglob("*")) < 60e6
    assert re.search(r"GLIBC_2\.\d+", (bundle / "NEEDS").read_text())


def test_it_takes_only_the_c_and_cpp_runtimes_from_the_system(bundle):
    listing = harness.run("ldd", *(bundle / "bin").iterdir(), bundle / "lib" / "libstepwell.so")
    found = set(re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?$", listing.stdout, re.M))
    carried = {name for name, path in found if Path(path).is_relative_to(bundle)}
    assert {"libgrpc", "libprotobuf-c", "libjansson"} <= {name.split(".")[0] for name in carried}
    assert all(SYSTEM_LIBRARY.match(name) or str(bundle) in path for name, path in found), found


def test_its_pytest_needs_no_installed_package(bundle):
    env = {"PYTHONPATH": str(bundle / "packages"), "PYTHONDONTWRITEBYTECODE": "1"}
    result = harness.run(sys.executable, "-S", "-m", "pytest", "--help", env=env)
    assert result.returncode == 0, result.stderr


def test_with_no_gpu_it_trains_on_the_cpu_and_claims_no_more(bundle, tmp_path):
    result, stages = run_test_gpu(bundle, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert stages == {"bundle": "passed", **dict.fromkeys(GPU_STAGES, "skipped")}
    assert "nothing was tested on a GPU" in result.stdout
    assert f"rootdir: {bundle}" in (tmp_path / "bundle.log").read_text()


def test_a_stage_that_fails_hangs_or_runs_nothing_hides_no_other(bundle, tmp_path):
    copy = Path(shutil.copytree(bundle, tmp_path / "bundle"))
    script = copy / "scripts" / "test-gpu"
    script.write_text(re.sub(r"\[device\]=\d+", "[device]=1", script.read_text()))
    write_program(copy / "bin" / "stepwell-bench-kernel", "echo the driver is too old; exit 1")
    write_program(copy / "bin" / "device_test", "exec tail -f /dev/null")
    python = write_program(
        tmp_path / "python",
        """case "$*" in
        *--ignore-glob*) echo "=== 9 skipped ===" ;;
        *--maxfail=3*) echo "=== 3 failed ==="; exit 1 ;;
        "-m pytest"*) echo "=== 3 passed ===" ;;
        *) exit 3 ;;
        esac""",
    )
    script.write_text(script.read_text().replace(" compute-sanitizer --tool", " false --tool"))
    result, stages = run_test_gpu(copy, tmp_path / "results", python)
    assert result.returncode == 1
    assert stages == {**dict.fromkeys(GPU_STAGES, "FAILED"), "bundle": "passed", "torch": "passed"}
    for note in ("device .* limit of 1 s", "c-api .* nothing ran", "benchmark .* status 3"):
        assert re.search(note, result.stdout)
    logs = {log.stem for log in (tmp_path / "results").iterdir()}
    assert logs == {"bundle", "device", "sanitizers", "c-api", "torch", "nccl", "benchmark"}


def test_a_folder_that_is_not_a_bundle_is_left_alone(tmp_path):
    (tmp_path / "thesis").touch()
    result = harness.run(BUNDLE, "--from", harness.BUILD, tmp_path)
    assert result.returncode == 2
    assert "not a bundle" in result.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["thesis"]
