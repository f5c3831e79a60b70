"""The docs' samples run as they are written, on a private network that has the hosts they name."""

import importlib
import inspect
import io
import os
import pkgutil
import re
import shutil
import socket
from contextlib import ExitStack, closing

import pytest
import torch

import harness
import stepwell
from pytorch import namespace, samples
from pytorch.processes import Processes

# By page and by words that are in the block. Every block that is not here is run.
NOT_RUN = {
    ("README.md", "scripts/test "): "it would run these tests",
    ("README.md", "pip install"): "minutes long; test_package.py and test_gpt.py do each part",
    ("architecture.md", "commit point"): "a picture, not code",
    ("c.md", "cmake --build"): "a whole build; test_c_example.py and test_install.py do the rest",
    ("checkpoint-format.md", "shard-1.safetensors"): "a listing, not code",
    ("clusters.md", "#SBATCH"): "it needs Slurm",
    ("elastic-trainer.md", "min_trainers=1"): "test_elastic_trainer.py runs it",
    ("failures.md", "scripts/chaos"): "minutes long; test_elastic.py makes a shorter run",
    ("gpu.md", "scripts/test-gpu"): "it needs a GPU; test_bundle.py runs it without one",
    ("hugging-face.md", "import StepwellTrainer\n"): "tests/huggingface has imported what it needs",
    ("hugging-face.md", "import StepwellTrainerMixin"): "likewise",
    ("hugging-face.md", "StepwellAccelerator()"): "likewise",
    ("hugging-face.md", "StepwellAccelerator(min_trainers"): "likewise",
    ("kubernetes.md", "helm install"): "it needs a cluster; tests/deploy goes as far as it can",
    ("kubernetes.md", "port-forward"): "likewise",
    ("security.md", "openssl rand"): "it needs certificates; test_security.py makes some",
    ("security.md", "expand-headers"): "likewise",
    ("performance.md", "scripts/bench"): "minutes long; test_bench.py runs it on a tiny model",
    ("testing.md", "tests/simulate"): "the C tests run the simulator",
    ("testing.md", "scripts/fuzz"): "most of an hour; scripts/test makes a shorter run",
    ("storage.md", "type: s3"): "it needs a bucket at Amazon; config_test.c reads such files",
}
HOSTS = f"127.0.0.1 localhost lead host-a {socket.gethostname()}\n127.0.0.2 host-b\n"
LEAD = "127.0.0.1:7470"
BLOCKS = list(samples.find_blocks())


def to_run(*languages):
    return [
        block
        for block in BLOCKS
        if block.language in languages
        and not any(page == block.page and words in block.code for page, words in NOT_RUN)
    ]


def succeed(*command, **options):
    result = harness.run(*command, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    hosts = tmp_path_factory.mktemp("etc") / "hosts"
    hosts.write_text(HOSTS)
    with namespace.private_machine(f"mount --bind '{hosts}' /etc/hosts") as holder:
        yield holder


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    """Checkpoint 7 of the job "default", at step 1,000."""
    folder = tmp_path_factory.mktemp("storage")
    model = samples.Model()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPWELL_CHECKPOINT_STORAGE", str(folder))
        optimizer = stepwell.ShardedOptimizer(model, torch.optim.AdamW(model.parameters()))
    with closing(optimizer):
        model(torch.randn(32)).backward()
        optimizer.step()
        state = optimizer.state_dict()
        # A load into a job that has checkpoints is followed by a save, which would take an id.
        optimizer.load_state_dict({**state, "stepwell": {"step_count": 1000}})
        for index in range(1, 8):
            assert optimizer.save_checkpoint() == index
    return folder


def start_clusters(cleanup, machine, storage, folder):
    """Start a cluster on host-a with the job "default", and an empty one on host-b."""
    flags = ["--checkpoint-storage", str(shutil.copytree(storage, folder / "storage"))]
    for listen, options in [("127.0.0.2:7470", {}), (LEAD, {"flags": flags})]:
        (folder / listen).mkdir()
        cluster = harness.Cluster(folder / listen, wrapper=namespace.wrapper(machine), **options)
        cleanup.callback(cluster.stop)
        cluster.start(listen)
    assert cluster.cli("checkpoint", "restore", "--job", "default").returncode == 0


@pytest.fixture(scope="module")
def python_outcomes(machine, storage, tmp_path_factory):
    folder, blocks = tmp_path_factory.mktemp("python"), to_run("python")
    env = {"STEPWELL_ADDRESS": LEAD, "RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    with ExitStack() as cleanup, Processes(folder) as processes:
        start_clusters(cleanup, machine, storage, folder)
        process = processes.start(
            namespace.inside, machine, samples.run_python, blocks, folder, env=env
        )
        for _ in blocks:
            process.wait_for_pause()
            process.proceed()
        return process.result()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation, in which the C example stands in for the reader's own `train.py`."""
    folder = tmp_path_factory.mktemp("prefix")
    succeed("cmake", "--install", harness.BUILD, "--prefix", folder)
    example = harness.BUILD / "bin" / "stepwell-example-mlp"
    for launcher in (folder / "bin" / "python", folder / "bin" / "torchrun"):
        launcher.write_text(f"#!/bin/sh\nSTEPWELL_JOB=own exec '{example}' --steps 100\n")
        launcher.chmod(0o755)
    return folder


@pytest.fixture
def shell(machine, storage, prefix, tmp_path):
    """`shell(code)` runs it beside a trainer.c, with clusters unless it starts its own."""
    harness.require("grpcurl")
    (tmp_path / "trainer.c").write_text(samples.c_program(""))
    env = {"HOME": str(tmp_path), "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    env |= {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}

    wrapper = namespace.wrapper(machine)

    def run(code):
        with ExitStack() as cleanup:
            if "stepwell-server" not in code:
                start_clusters(cleanup, machine, storage, tmp_path)
            # `timeout` also ends whatever the sample has put in the background.
            bash = ("env", "--chdir", tmp_path, "timeout", "120", "bash", "-c")
            succeed(*wrapper, *bash, samples.shell_script(code), env=env, timeout=180)

    return run


def test_every_block_is_run_or_has_a_reason():
    run = to_run("python", "sh", "c", "cmake")
    excused = []
    for page, words in NOT_RUN:
        found = [block for block in BLOCKS if block.page == page and words in block.code]
        assert found, f"no block of {page} has {words!r}; take it out of NOT_RUN"
        excused += found
    assert [str(block) for block in BLOCKS if block not in run + excused] == []


@pytest.mark.parametrize("block", to_run("python"), ids=str)
def test_a_python_sample_runs(block, python_outcomes):
    assert not isinstance(python_outcomes[block], str), python_outcomes[block]


@pytest.mark.parametrize("block", to_run("sh"), ids=str)
def test_a_shell_sample_succeeds(block, shell):
    shell(block.code)


@pytest.mark.parametrize("block", to_run("c"), ids=str)
def test_every_call_of_a_c_sample_succeeds(block, shell, tmp_path):
    (tmp_path / "trainer.c").write_text(samples.c_program(block.code))
    shell(
        "cc -std=c11 -pedantic -Werror trainer.c $(pkg-config --cflags --libs stepwell)\n"
        f"STEPWELL_ADDRESS={LEAD} STEPWELL_JOB=sample ./a.out"
    )


@pytest.mark.parametrize("block", to_run("cmake"), ids=str)
def test_a_cmake_sample_links(block, shell, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(samples.CMAKE_PRELUDE + block.code)
    shell(f"cmake -B build\ncmake --build build\nSTEPWELL_ADDRESS={LEAD} build/trainer")


def test_the_recipe_for_resuming_gives_an_unbroken_run_with_two_groups(tmp_path, monkeypatch):
    (recipe,) = [b.code for b in BLOCKS if b.page == "pytorch.md" and "progress.extra" in b.code]
    monkeypatch.setenv("STEPWELL_CHECKPOINT_STORAGE", str(tmp_path))

    def run(job, last_step):
        model = samples.Model()
        groups = [{"params": model.head[n].parameters(), "lr": 0.1 / 10**n} for n in (0, 1)]
        names = {"model": model, "adamw": torch.optim.AdamW(groups), "steps": 8}
        names |= {module.__name__: module for module in (io, stepwell, torch)}
        backward = "model.zero_grad(); (loss := model(torch.arange(32.0).sin())).backward()"
        monkeypatch.setenv("STEPWELL_JOB", job)
        exec(recipe.replace("...", backward).replace("< steps", f"< {last_step}"), names)
        names["optimizer"].close()
        return model.state_dict()

    run("stopped", 5)
    torch.testing.assert_close(run("stopped", 8), run("unbroken", 8), rtol=0, atol=0)


def test_the_migrated_loop_gives_the_weights_of_the_original(python_outcomes):
    before, after = (python_outcomes[block] for block in BLOCKS if block.page == "migrating.md")
    torch.testing.assert_close(after, before)
    assert not torch.allclose(after["head.1.weight"], samples.Model().head[1].weight)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("fairscale.optim", "OSS"),
        ("fairscale.nn", "ShardedDataParallel"),
        ("torch.distributed.optim", "ZeroRedundancyOptimizer"),
    ],
)
def test_the_migration_tables_have_every_argument_and_method(module, name):
    theirs = getattr(importlib.import_module(module), name)
    expected = parameters_of(theirs.__init__)
    for member, value in vars(theirs).items():
        if not member.startswith("_"):
            call = f"({', '.join(parameters_of(value))})" if callable(value) else ""
            expected.append(member + call)
    page = (harness.ROOT / "docs" / "migrating.md").read_text()
    section = re.search(rf"^## .*`{name}`\n((?s:.*?))^## ", page, re.M)[1]
    first_column = "".join(re.findall(r"^\|([^|]*)", section, re.M))
    assert set(re.findall(r"`(.*?)`", first_column)) == set(expected)


def parameters_of(method):
    _self, *parameters = inspect.signature(method).parameters.values()
    return [str(inspect.Parameter(each.name, each.kind)) for each in parameters]


def test_every_public_name_has_a_docstring():
    found = [each.name for each in pkgutil.iter_modules(stepwell.__path__, "stepwell.")]
    modules = [stepwell, *(importlib.import_module(name) for name in found if "._" not in name)]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    assert [each for each in modules + public if not each.__doc__] == []
    # An override may leave it to the method that it overrides.
    bare = [
        f"{owner.__name__}.{name}"
        for owner in filter(inspect.isclass, public)
        for name, member in inspect.getmembers(owner)
        if not name.startswith("_") and is_ours(member) and not inspect.getdoc(member)
    ]
    assert bare == []


def is_ours(member):
    function = member.fget if isinstance(member, property) else member
    return inspect.isroutine(function) and "stepwell" in getattr(function, "__module__", "")
