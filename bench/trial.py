"""One trial: one system, at one setting, trains one work from the start in new processes."""

import contextlib
import itertools
import pickle
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench.options import Options
from bench.processes import WORKERS, local_cluster, run_workers
from bench.systems import Settings, System
from bench.trainer import Assignment, Outcome, train
from bench.works import Work


@dataclass(frozen=True)
class Trial:
    """Each figure is that of the worst trainer."""

    settings: Settings
    step_seconds: list[float]
    state_bytes: int
    peak_bytes: int
    error: float | None

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.step_seconds)


@contextlib.contextmanager
def assign(
    work: Work,
    system: System,
    settings: Settings,
    reference: Path,
    options: Options,
    shard_settings: Mapping[str, str] | None = None,
) -> Iterator[Assignment]:
    """Makes ready what a trial's trainers need: a folder and, for Stepwell, new shards."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stepwell-bench-")))
        environment = {}
        if system.role == "stepwell":
            cluster = local_cluster(options.programs, options.shards, "cpu", shard_settings)
            environment["STEPWELL_ADDRESS"] = stack.enter_context(cluster)
        barrier = WORKERS.Barrier(work.trainers)
        yield Assignment(work, system, settings, environment, reference, folder, barrier)


def run_trial(
    work: Work, system: System, settings: Settings, reference: Path, options: Options
) -> Trial:
    with assign(work, system, settings, reference, options) as assignment:
        run_workers(train, work.trainers, assignment)
        files = [assignment.outcome_file(rank) for rank in range(work.trainers)]
        return combine(work, settings, [pickle.loads(file.read_bytes()) for file in files])


def combine(work: Work, settings: Settings, outcomes: list[Outcome]) -> Trial:
    """A step ends when its last trainer is done, and lasts from the end of the one before."""
    ends = [max(ranks) for ranks in zip(*(each.step_ends for each in outcomes), strict=True)]
    durations = [end - start for start, end in itertools.pairwise(ends)]
    return Trial(
        settings,
        step_seconds=durations[-work.timed_steps :],
        state_bytes=max(each.state_bytes for each in outcomes),
        peak_bytes=max(each.peak_bytes for each in outcomes),
        error=max((each.error for each in outcomes if each.error is not None), default=None),
    )
