"""`pip install .` gives a package that works with nothing from the source tree or its build."""

import os
import sys

import pytest

import harness

TRAIN_ONE_STEP = """
import torch, stepwell

model = torch.nn.ParameterList([torch.zeros(())])
optimizer = stepwell.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.5))
model[0].backward()
optimizer.step()
print(stepwell.__file__, model[0].item())
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The variables that make an installation the only Stepwell in sight."""
    target = tmp_path_factory.mktemp("installed")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    pip = (sys.executable, "-m", "pip", "install", *offline, "--target", target, harness.ROOT)
    # The build under test has compiled the kernels for each family of GPU already.
    result = harness.run(
        *pip, "--config-settings=cmake.define.STEPWELL_GPU_CODE=compute_80", timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    path = f"{target / 'bin'}{os.pathsep}{os.defpath}"
    return {"PYTHONPATH": str(target), "PATH": path, "STEPWELL_LIBRARY": ""}


@pytest.mark.parametrize("program", ["stepwell", "stepwell-server"])
def test_each_program_is_on_the_path_and_does_not_import_torch(program, installed):
    result = harness.run(program, "--help", env={**installed, "PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr
    assert program in result.stdout
    assert "stepwell._programs" in result.stderr
    assert "torch" not in result.stderr


def test_the_installed_command_finds_the_installed_server(installed):
    result = harness.run(
        "stepwell", "local", "--shards", "2", "--", "stepwell", "status", env=installed
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("cpu (") == 2


def test_the_installed_package_trains_on_a_private_shard(installed):
    result = harness.run(sys.executable, "-c", TRAIN_ONE_STEP, env=installed)
    assert result.stdout == f"{installed['PYTHONPATH']}/stepwell/__init__.py -0.5\n", result.stderr


def test_a_missing_library_is_explained(tmp_path):
    env = {"PYTHONPATH": str(harness.ROOT / "client/python"), "STEPWELL_LIBRARY": f"{tmp_path}/no"}
    result = harness.run(sys.executable, "-c", "import stepwell._library as l; l.load()", env=env)
    assert f"{tmp_path}/no" in result.stderr
    assert "set STEPWELL_LIBRARY" in result.stderr
