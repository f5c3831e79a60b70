"""The variables of torchrun, MPI and Slurm say who is which rank, so none trains alone unasked."""

import pytest
import torch

import stepwell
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
