"""The wheel works in a new virtual environment, on a machine with none of the build's libraries."""

import importlib
import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

import harness
from pytorch import namespace

WHEEL = harness.ROOT / "scripts" / "wheel"
MANYLINUX_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|z|gcc_s|stdc\+\+)\.so")
BLAS = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libopenblas.so.0").resolve()
PYTHONS_LIBRARY = re.compile(r"lib(ssl|crypto)\.so")

TYPED_SCRIPT = """
import torch, stepwell

def train(model: torch.nn.Module, adam: torch.optim.Adam) -> str:
    optimizer = stepwell.ShardedOptimizer(model, adam, address=7470)
    step: str = stepwell.pull_weights(model)
    return optimizer.last_step.ranks
"""
# Reading torch's and Lightning's types takes a minute. scripts/lint checks the package with them.
MYPY_SETTINGS = """
[mypy]
[mypy-torch.*,lightning.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def output_of(*command, **options):
    result = harness.run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def libraries_of(*files):
    """The path that the loader finds for each library that they need."""
    return dict(re.findall(r"(\S+) => (.+?)(?: \(0x\w+\))?$", output_of("ldd", *files), re.M))


class Environment:
    """A new virtual environment that borrows PyTorch. `variables` make it the only one in sight."""

    def __init__(self, folder, requirement):
        output_of(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python = folder / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        lenders = {sysconfig.get_path("purelib"), str(Path(torch.__file__).parents[1])}
        (self.packages / "borrowed.pth").write_text("\n".join(lenders))
        install = (self.python, "-m", "pip", "install", "--no-index", "--no-build-isolation")
        env = {"PYTHONPATH": "", "CMAKE_ARGS": "-DSTEPWELL_GPU_CODE=compute_80"}
        output_of(*install, requirement, env=env, timeout=1800)
        path = f"{folder / 'bin'}{os.pathsep}{os.defpath}"
        self.variables = {"PATH": path, "PYTHONPATH": "", "STEPWELL_LIBRARY": ""}

    def check_training(self, folder, wrapper=()):
        example = shutil.copy(harness.ROOT / "examples" / "gpt.py", folder)
        command = *wrapper, "python", example, "--steps", "8"
        output = output_of(*command, env=self.variables, timeout=5 * harness.DEADLINE_SECONDS)
        losses = [float(loss) for loss in re.findall(r"^step .* loss (\S+)", output, re.M)]
        assert len(losses) == 8
        assert losses[-1] < 0.8 * losses[0]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    harness.require("patchelf")
    command = WHEEL, "--from", harness.BUILD, tmp_path_factory.mktemp("a folder")
    return Path(output_of(*command, timeout=10 * harness.DEADLINE_SECONDS).rstrip("\n"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("new venv"), wheel)


@pytest.fixture(scope="module")
def bare_machine():
    """The command that runs another where the libraries that the build linked are empty files."""
    linked = libraries_of(harness.SERVER, harness.CLI, harness.LIBRARY, BLAS)
    hide = [
        f"mount --bind /dev/null {path}"
        for name, path in {**linked, BLAS.name: BLAS}.items()
        if not (MANYLINUX_LIBRARY.match(name) or PYTHONS_LIBRARY.match(name))
    ]
    with namespace.private_machine(*hide) as holder:
        wrapper = namespace.wrapper(holder)
        assert "while loading shared libraries" in harness.run(*wrapper, harness.SERVER).stderr
        yield wrapper


def test_it_takes_from_the_system_only_what_its_tag_promises(wheel, installed):
    glibc = re.fullmatch(r"stepwell-[\d.]+-py3-none-manylinux_2_(\d+)_\w+\.whl", wheel.name)[1]
    ours = [*installed.packages.glob("stepwell/bin/*"), *installed.packages.glob("stepwell/lib/*")]
    names = {"stepwell", "stepwell-server", "libstepwell.so", "libopenblas.so.0"}
    assert {file.name for file in ours} == names
    for name, path in libraries_of(*ours).items():
        assert MANYLINUX_LIBRARY.match(name) or Path(path).is_relative_to(installed.packages)
    headers = output_of("objdump", "-p", *ours, *installed.packages.glob("stepwell.libs/*"))
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= int(glibc)


def test_it_has_every_module_of_the_package_and_its_subpackages(wheel):
    source = harness.ROOT / "client" / "python"
    modules = {str(file.relative_to(source)) for file in source.glob("stepwell/**/*.py")}
    assert {"stepwell/accelerate/__init__.py", "stepwell/transformers/__init__.py"} <= modules
    with zipfile.ZipFile(wheel) as archive:
        assert modules <= set(archive.namelist())


def test_each_library_that_it_carries_has_its_notice(wheel):
    with zipfile.ZipFile(wheel) as archive:
        notices = {
            name.partition("/licenses/")[2]: archive.read(name)
            for name in archive.namelist()
            if ".dist-info/licenses/" in name
        }
    carried = [
        Path(path).resolve()
        for name, path in {**libraries_of(harness.SERVER, BLAS), BLAS.name: BLAS}.items()
        if not MANYLINUX_LIBRARY.match(name)
    ]
    for package in re.findall(r"^[^:]+", output_of("dpkg", "--search", *carried), re.M):
        notice = Path("/usr/share/doc", package, "copyright").read_bytes()
        assert notices[f"{package}/copyright"] == notice
    assert b"Apache License" in notices["common-licenses/Apache-2.0"]


def test_it_has_the_cuda_device_and_its_notice_if_the_build_has(installed):
    has_cuda = (harness.BUILD / "kernels" / "cuda" / "kernels.o").exists()
    for file in ("bin/stepwell-server", "lib/libstepwell.so"):
        sections = output_of("objdump", "--section-headers", installed.packages / "stepwell" / file)
        assert (".nv_fatbin" in sections) == has_cuda
    assert any(installed.packages.glob("*.dist-info/licenses/cuda-runtime/*")) == has_cuda


def test_a_folder_that_is_not_a_build_is_refused(tmp_path):
    result = harness.run(WHEEL, "--from", tmp_path, tmp_path)
    assert result.returncode == 2
    assert f"no bin/stepwell-server in {tmp_path}" in result.stderr


@pytest.mark.parametrize("program", ["stepwell", "stepwell-server"])
def test_each_program_is_on_the_path_and_does_not_import_torch(program, installed, bare_machine):
    env = {**installed.variables, "PYTHONPROFILEIMPORTTIME": "1"}
    result = harness.run(*bare_machine, program, "--help", env=env)
    assert result.returncode == 0, result.stderr
    assert program in result.stdout
    assert "stepwell._programs" in result.stderr
    assert "torch" not in result.stderr


def test_the_installed_command_finds_the_installed_server(installed, bare_machine):
    command = ("stepwell", "local", "--shards", "2", "--", "stepwell", "status")
    assert output_of(*bare_machine, *command, env=installed.variables).count("cpu (") == 2


def test_the_installed_command_tells_shards_where_pytorchs_cublas_is(installed, tmp_path):
    library = tmp_path / "nvidia" / "cu13" / "lib" / "libcublas.so.13"
    library.parent.mkdir(parents=True)
    library.touch()
    command = ("stepwell", "local", "--", "printenv", "STEPWELL_CUBLAS_LIBRARY")
    env = {**installed.variables, "PYTHONPATH": str(tmp_path)}
    assert str(library) in output_of(*command, env=env).splitlines()


def test_the_wheel_trains_the_example(installed, bare_machine, tmp_path):
    installed.check_training(tmp_path, bare_machine)


def step_by_muon(packages):
    """Step on a shard of this process's own. Return the weights, and what the shard has mapped."""
    sys.path.insert(0, str(packages))
    stepwell = importlib.import_module("stepwell")
    model = torch.nn.ParameterList([torch.zeros(2, 2)])
    muon = torch.optim.Muon(model.parameters(), lr=1, ns_steps=1, ns_coefficients=(1, 1, 1))
    optimizer = stepwell.ShardedOptimizer(model, muon)
    model[0].sum().backward()
    optimizer.step()
    children = "".join(each.read_text() for each in Path("/proc/self/task").glob("*/children"))
    shard = Path("/proc", children.split()[0])
    return (
        model[0].flatten().tolist(),
        (shard / "maps").read_text(),
        (shard / "environ").read_text(),
        Path("/proc/self/maps").read_text(),
    )


def test_its_shards_run_muon_by_its_own_openblas(installed, processes):
    started = processes.start(step_by_muon, installed.packages, env=installed.variables)
    weights, shard_maps, shard_variables, trainer_maps = started.result()
    assert weights == pytest.approx([-1.5] * 4)
    assert f"{installed.packages}/stepwell/lib/libopenblas.so.0" in shard_maps
    assert f"{installed.packages}/stepwell.libs/libgfortran-" in shard_maps
    # A shard on a GPU would use the trainer's cuBLAS, if its PyTorch has one.
    told = re.findall(r"STEPWELL_CUBLAS_LIBRARY=([^\0]+)", shard_variables)
    loaded = set(re.findall(r"/.*/libcublas\.so.*", trainer_maps))
    assert {os.path.realpath(path) for path in told} == loaded


@pytest.mark.long
def test_an_install_from_git_trains_the_example(tmp_path):
    Environment(tmp_path / "venv", f"git+{harness.ROOT.as_uri()}").check_training(tmp_path)


def use_in_turn(order, packages, address, job):
    """Start one gRPC after the other, call the shard by both, and go on with the one left open."""
    assert not {"grpc", "stepwell"} & set(sys.modules)
    sys.path.insert(0, str(packages))
    model = torch.nn.ParameterList([torch.zeros(())])

    def open_stepwell(stepwell):
        sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        optimizer = stepwell.ShardedOptimizer(
            model, sgd, address=address, job=job, transport="grpc"
        )
        model[0].backward()
        return optimizer.step, optimizer.close

    def open_grpc(grpc):
        channel = grpc.insecure_channel(address)
        get_status = channel.unary_unary("/stepwell.v1.State/GetStatus")
        return lambda: replies.append(get_status(b"", timeout=30)), channel.close

    replies, openers = [], {"stepwell": open_stepwell, "grpc": open_grpc}
    use_first, close_first = openers[order[0]](importlib.import_module(order[0]))
    use_first()
    use_second, _ = openers[order[1]](importlib.import_module(order[1]))
    use_second()
    use_first()
    close_first()
    use_second()
    return model[0].item(), replies, Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("order", [("grpc", "stepwell"), ("stepwell", "grpc")], ids="-then-".join)
def test_it_lives_beside_grpcio(order, installed, shared, job, processes):
    arguments = order, installed.packages, shared(2).address, job
    weight, replies, maps = processes.start(
        use_in_turn, *arguments, env=installed.variables
    ).result()
    assert weight == -1.0
    assert job.encode() in replies[-1]
    assert f"{installed.packages}/stepwell.libs/libgrpc-" in maps
    assert "/cygrpc." in maps


def test_a_type_checker_sees_the_installed_types(installed, tmp_path):
    (tmp_path / "script.py").write_text(TYPED_SCRIPT)
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    mypy = (installed.python, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "script.py")
    result = harness.run("env", "--chdir", tmp_path, *mypy, env=installed.variables)
    errors = re.findall(r"^script.py:(\d+): error: .*\[(.*)\]$", result.stdout, re.M)
    assert errors == [("5", "arg-type"), ("6", "assignment"), ("7", "return-value")], result


def test_a_missing_library_is_explained(tmp_path):
    env = {"PYTHONPATH": str(harness.ROOT / "client/python"), "STEPWELL_LIBRARY": f"{tmp_path}/no"}
    result = harness.run(sys.executable, "-c", "import stepwell._library as l; l.load()", env=env)
    assert f"{tmp_path}/no" in result.stderr
    assert "set STEPWELL_LIBRARY" in result.stderr
