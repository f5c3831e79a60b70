"""The variables of torchrun, MPI and Slurm say who is which rank, so none trains alone unasked.
Ranks that a launcher restarts go on with their job."""

import contextlib
import io
import itertools
import logging
import re
import sys

import pytest
import torch

import harness
import stepwell
from pytorch.custom_optimizers import OwnSGD
from pytorch.recipes import zeros

# Rank {r} of two. The outer launcher's variables say something else.
LAUNCHERS = {
    "srun": "SLURM_PROCID={r} SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2",
    "srun on part of the allocation": (
        "SLURM_PROCID={r} SLURM_NTASKS=8 SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=2"
    ),
    "an old srun": "SLURM_PROCID={r} SLURM_NTASKS=2 SLURM_STEPID=0",
    "Open MPI": "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE=2 PMIX_RANK={r}",
    "MPICH": "PMI_RANK={r} PMI_SIZE=2",
    "MVAPICH": "MV2_COMM_WORLD_RANK={r} MV2_COMM_WORLD_SIZE=2",
    "mpirun in an allocation": (
        "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE=2 "
        "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1"
    ),
    "torchrun under srun": (
        "RANK={r} WORLD_SIZE=2 SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_ID=0 PMI_RANK=0 PMI_SIZE=1"
    ),
}


def variables(text):
    return dict(each.split("=") for each in text.split())


def step_under_each(address, job, rank, world_size):
    found = {}
    for number, (name, text) in enumerate(LAUNCHERS.items()):
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in variables(text.format(r=rank)).items():
                patch.setenv(variable, value)
            model = zeros(())
            inner = torch.optim.SGD(model.parameters(), lr=1.0)
            optimizer = stepwell.ShardedOptimizer(
                model, inner, address=address, job=f"{job}-{number}", timeout=20
            )
        model[0].grad = torch.tensor(2.0 + 4 * rank)
        optimizer.step()
        found[name] = optimizer.rank, optimizer.world_size, model[0].item()
        optimizer.close()
    return found


def test_ranks_find_each_other_under_each_launcher(shared, job, processes):
    results = processes.run_ranks(2, step_under_each, shared(2).address, job)
    assert results == [dict.fromkeys(LAUNCHERS, (rank, 2, -4.0)) for rank in range(2)]


@pytest.mark.parametrize(
    "text",
    [
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7",
        "SLURM_NTASKS=4 SLURM_JOB_ID=7",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1",
    ],
    ids=["a batch script", "salloc", "an interactive step", "srun with one task"],
)
def test_a_lone_process_in_an_allocation_is_one_trainer(text, wrap, monkeypatch):
    for variable, value in variables(text).items():
        monkeypatch.setenv(variable, value)
    assert wrap(zeros(()), address=None).world_size == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0",
            "4 trainers need a cluster.*SLURM_NTASKS",
        ),
        ("PMIX_RANK=1", "PMIX_RANK is set, but nothing says how many"),
        ("PMI_RANK=2 PMI_SIZE=2", "rank"),
        ("OMPI_COMM_WORLD_RANK=one OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK"),
    ],
)
def test_a_rank_that_would_train_alone_is_refused(text, message, wrap, monkeypatch):
    for variable, value in variables(text).items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(stepwell.Invalid, match=message):
        wrap(zeros(()), address=None)
    assert wrap(zeros(()), address=None, rank=0, world_size=1).world_size == 1


def start_script(address, job, kind, shape=()):
    """Return a model whose weight counts the steps, its optimizer, and the loop's body."""
    model = zeros(shape)
    inner = torch.optim.SGD(model.parameters(), lr=1.0)
    if kind == "local":
        optimizer = stepwell.LocalSGD(model, inner, every=1, address=address, job=job)
    else:
        optimizer = stepwell.ShardedOptimizer(model, inner, address=address, job=job)

    def step():
        model[0].grad = torch.tensor(-1.0)
        optimizer.step()

    return model, optimizer, step


def count_to_four(address, job, kind, start, stop=4):
    model, optimizer, step = start_script(address, job, kind)
    other = start_script(address, f"{job}-other", "sharded")[1:]
    with contextlib.closing(optimizer), contextlib.closing(other[0]):
        try:
            for _ in range(optimizer.step_count if start == "job" else start, stop):
                step()
                other[1]()
        except stepwell.Invalid as error:
            return str(error)
        return model[0].item()


@pytest.mark.parametrize("kind", ["sharded", "local"])
def test_a_restarted_script_steps_only_if_it_asks_where_the_job_is(kind, shared, job, processes):
    def attempt(*arguments):
        address, env = shared(2).address, {"STEPWELL_RUN_ID": job}
        return processes.start(count_to_four, address, job, kind, *arguments, env=env).result()

    assert attempt(0, 2) == 2
    remedies = r"start the loop at optimizer\.step_count.*optimizer\.load_state_dict"
    assert re.search(f"restarted.*step 2.*{remedies}", attempt(0))
    assert attempt("job") == 4


def load_and_step(address, job, kind):
    """Resume as a script for DDP does, which knows only of the wrapped optimizer."""
    model = zeros(())
    inner = kind(model.parameters(), lr=1.0)
    saved = inner.state_dict()
    optimizer = stepwell.ShardedOptimizer(model, inner, address=address, job=job)
    with contextlib.closing(optimizer):
        model.load_state_dict({"0": torch.tensor(5.0)})
        inner.load_state_dict(saved)
        model[0].grad = torch.tensor(-1.0)
        optimizer.step()
        return model[0].item()


@pytest.mark.parametrize("kind", [torch.optim.SGD, OwnSGD])
def test_a_restarted_script_may_load_its_wrapped_optimizer(kind, shared, job, processes):
    address, env = shared(2).address, {"STEPWELL_RUN_ID": job}
    for _ in range(2):
        assert processes.start(load_and_step, address, job, kind, env=env).result() == 6


def make_one_pass(address, job, steps=None, asks=False):
    """Return how often each of three samples has been trained on, or the error."""
    model, optimizer, _ = start_script(address, job, "sharded", shape=3)
    sampler = stepwell.ElasticSampler(optimizer, 3, 1)
    with contextlib.closing(optimizer):
        assert not asks or sampler.epoch == 0
        try:
            for batch in itertools.islice(sampler, steps):
                optimizer.zero_grad()
                (-model[0][batch].sum()).backward()
                optimizer.step()
        except stepwell.Invalid as error:
            return str(error)
        return model[0].tolist()


def log_the_step_and_begin_a_pass(address, job):
    """Return the package's log."""
    model, optimizer, _ = start_script(address, job, "sharded", shape=3)
    logging.getLogger("stepwell").addHandler(logging.StreamHandler(log := io.StringIO()))
    with contextlib.closing(optimizer):
        print(optimizer.step_count, model[0].tolist(), file=log)
        next(iter(stepwell.ElasticSampler(optimizer, 3, 1)))
    return log.getvalue()


def test_a_restarted_script_with_a_sampler_is_told_to_loop_on_its_epoch(shared, job, processes):
    def attempt(*arguments):
        address, env = shared(2).address, {"STEPWELL_RUN_ID": job}
        return processes.start(make_one_pass, address, job, *arguments, env=env).result()

    assert sum(attempt(1)) == 1
    assert re.search(r"restarted.*loop on sampler\.epoch", attempt())
    assert attempt(None, True) == [1, 1, 1]
    assert re.search(r"epoch 1.*loop on sampler\.epoch", attempt())
    env = {"STEPWELL_RUN_ID": job}
    warnings = processes.start(log_the_step_and_begin_a_pass, shared(2).address, job, env=env)
    assert "counts its own passes" in warnings.result()


# The C example as a worker, since it starts at once. On the first attempt rank 0 is killed at its
# second report, which is at step 50 of 300.
WORKER = """exec >>"$1" 2>&1
test "$RANK$TORCHELASTIC_RESTART_COUNT" = 00 || exec "$0"
"$0" | { read -r line; echo "$line"; read -r line; kill -KILL 0; }"""


def torchrun(flags, log):
    """Return whether the run succeeded."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    example = harness.BUILD / "bin" / "stepwell-example-mlp"
    flags = [*flags.split(), "--nproc-per-node=2", "--max-restarts=2", "--local-addr=127.0.0.1"]
    flags += ["--monitor-interval=0.02", f"--log-dir={log.parent}", "--no-python"]
    try:
        run.main([*flags, "sh", "-c", WORKER, str(example), str(log)])
    except ChildFailedError:
        return False
    return True


@pytest.mark.parametrize(
    "flags",
    ["--standalone", "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --rdzv-id=123"],
    ids=["a random id", "an id that is used again"],
)
def test_torchrun_resumes_its_own_job_and_no_other(flags, shared, job, processes, tmp_path):
    cluster = shared(2)
    env = {"STEPWELL_ADDRESS": cluster.address, "STEPWELL_JOB": job}
    first, second = tmp_path / "first", tmp_path / "second"
    assert processes.start(torchrun, flags, first, env=env).result(), first.read_text()
    assert len(re.findall(r"step +1 ", first.read_text())) == 1
    assert int(cluster.job(job)["step"]) == 300

    assert not processes.start(torchrun, flags, second, env=env).result()
    assert second.read_text().count("is already at step 300") >= 2
    assert "checksum" not in second.read_text()


WITH_A_GROUP = """
import os, sys, torch, stepwell
from torch import distributed

distributed.init_process_group("gloo")
model = torch.nn.Linear(1, 1)
inner = torch.optim.SGD(model.parameters(), lr=0.1)
optimizer = stepwell.ShardedOptimizer(model, inner, min_trainers=int(sys.argv[1]) or None)
first = optimizer.step_count
while optimizer.step_count < 6:
    if (optimizer.step_count, optimizer.rank, first) == (3, 0, 0):
        os.kill(os.getpid(), 9)
    distributed.barrier()
    optimizer.zero_grad()
    model(torch.ones(1)).backward()
    optimizer.step()
os.write(1, f"from {first} to {optimizer.step_count}\\n".encode())
distributed.barrier()
distributed.destroy_process_group()
"""


@pytest.mark.long
@pytest.mark.parametrize("min_trainers", ["0", "2"])
def test_stepwell_local_restarts_ranks_that_need_their_process_group(min_trainers):
    env = {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(harness.ROOT / "client" / "python"),
        "STEPWELL_LIBRARY": str(harness.LIBRARY),
    }
    command = (sys.executable, "-c", WITH_A_GROUP, min_trainers)
    local = (harness.CLI, "local", "--trainers=2", "--")
    result = harness.run(*local, *command, env=env, timeout=3 * harness.DEADLINE_SECONDS)
    assert (result.returncode, result.stdout) == (0, "from 3 to 6\n" * 2), result.stderr
