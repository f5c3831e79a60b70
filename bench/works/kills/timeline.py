"""Works out from the steps of one run how much time it lost."""

import itertools
import statistics
from dataclasses import dataclass
from functools import cached_property

from bench.processes import TrialError
from bench.works.kills.task import Step, Task


def distinct_steps(records: list[Step]) -> list[Step]:
    """Returns the first record of each step, in order. A step that is made again counts again."""
    steps: dict[tuple[int, int], Step] = {}
    for record in sorted(records, key=lambda each: each.end):
        steps.setdefault((record.attempt, record.number), record)
    return list(steps.values())


def is_full(task: Task, before: Step, step: Step) -> bool:
    """Returns whether `step` directly follows `before`, and has a sample from every trainer."""
    follows = (step.attempt, step.number) == (before.attempt, before.number + 1)
    return follows and step.samples - before.samples == task.trainers


@dataclass(frozen=True)
class Timeline:
    task: Task
    start: float  # when the launcher was started
    steps: list[Step]  # from the first that every trainer took part in, to the run's last
    kills: list[float]

    @property
    def seconds(self) -> float:
        return self.steps[-1].end - self.start

    @property
    def startup_seconds(self) -> float:
        return self.steps[0].end - self.start

    @cached_property
    def step_seconds(self) -> float:
        """The mean time of the steps that no kill, restart or save has disturbed."""
        times = [
            step.end - before.end
            for earlier, before, step in zip(
                self.steps, self.steps[1:], self.steps[2:], strict=False
            )
            if is_full(self.task, earlier, before)
            and is_full(self.task, before, step)
            and not self.task.saves_after(before.number)
            and not any(before.end <= kill <= step.end for kill in self.kills)
        ]
        if not times:
            raise TrialError("no step was undisturbed; give it more --steps")
        return statistics.fmean(times)

    @property
    def lost_seconds(self) -> float:
        """How much longer the run took than its own undisturbed steps would have."""
        first, last = self.steps[0], self.steps[-1]
        needed_steps = (last.samples - first.samples) / self.task.trainers
        return last.end - first.end - needed_steps * self.step_seconds

    @property
    def restart_seconds(self) -> float:
        """The time in which the whole job stood still for restarts. No checkpoint period can lose
        less on as many kills."""
        return sum(
            step.end - before.end - self.step_seconds
            for before, step in itertools.pairwise(self.steps)
            if step.attempt != before.attempt
        )
