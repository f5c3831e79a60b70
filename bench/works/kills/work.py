"""Makes the same run with each system, once undisturbed and once with kills, and compares them."""

import itertools
import json
import os
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from bench.network import isolated_host
from bench.options import Options
from bench.processes import TRIAL_TIMEOUT_SECONDS, TrialError, run_in_worker, scratch_folder
from bench.reference import train_reference
from bench.report import Section, Verdict, milliseconds, progress
from bench.workload import Workload
from bench.works.kills import with_ddp
from bench.works.kills.launchers import SYSTEMS, launch
from bench.works.kills.task import Step, Task
from bench.works.kills.timeline import Timeline, distinct_steps, is_full
from bench.works.steps import GPT

KILLS = replace(GPT, trainers=4, timed_steps=160)
REHEARSAL_STEPS = 800  # of the tiny model; they must outlast a restart
KILL_EVERY_SECONDS = 30
POLL_SECONDS = 0.1
SAVE_SAMPLES = 7
LOG_TAIL_CHARACTERS = 4000
COLUMNS = [
    "System",
    "Step, ms",
    "No kills, s",
    "With kills, s",
    "Kills",
    "Difference, s",
    "Lost at its own pace, s",
    "For each kill, s",
]
# The most that Stepwell may lose, as a share of what each peer loses.
TARGETS = {"ddp": 1 / 3, "torchft": 1.0}


def follow(task: Task, has_failed: Callable[[], bool], first_kill: float | None) -> Timeline:
    """Follows a run to its last step. It kills each rank in turn, the first of them `first_kill`
    seconds after all trainers have begun to step."""
    start = time.monotonic()
    records: list[Step] = []
    kills: list[float] = []
    with (task.folder / "steps").open() as lines:
        while True:
            time.sleep(POLL_SECONDS)
            failed = has_failed()
            records += [Step(*json.loads(line)) for line in lines]
            steps = distinct_steps(records)
            full = [it for before, it in itertools.pairwise(steps) if is_full(task, before, it)]
            if steps and steps[-1].samples >= task.samples:
                break
            if failed or time.monotonic() > start + TRIAL_TIMEOUT_SECONDS:
                raise TrialError("it did not finish")
            if first_kill is None or not full:
                continue
            due = full[0].end + first_kill + len(kills) * KILL_EVERY_SECONDS
            # A kill waits for the recovery from the last one, so that the victim's pid is current.
            recovered = not kills or (len(full) > 1 and full[-2].end > kills[-1])
            if recovered and time.monotonic() >= due:
                rank = len(kills) % task.trainers
                os.kill([it.pid for it in records if it.rank == rank][-1], signal.SIGKILL)
                kills.append(time.monotonic())
    if not full:
        raise TrialError("the trainers never all took part in a step; give it more --steps")
    # On shared cores, a system whose trainer never came back would seem to lose nothing.
    if kills and not any(step.end > kills[0] for step in full[:-1]):
        raise TrialError("the killed trainer never stepped again; give it more --steps")
    return Timeline(task, start, steps[steps.index(full[0]) :], kills)


def make_run(
    name: str, workload: Workload, programs: Path, first_kill: float | None, save_every: int = 0
) -> Timeline:
    samples = workload.timed_steps * workload.trainers
    with scratch_folder() as folder, isolated_host() as host:
        task = Task(workload.model, workload.trainers, samples, folder, save_every)
        with launch(SYSTEMS[name].commands(task, programs), host, folder / "log") as has_failed:
            try:
                return follow(task, has_failed, first_kill)
            except TrialError as error:
                log = (folder / "log").read_text()[-LOG_TAIL_CHARACTERS:]
                raise TrialError(f"{error}\nThe end of its log:\n{log}") from error


def time_save(workload: Workload) -> float:
    model, (optimizer,) = train_reference(replace(workload, warmup_steps=1, timed_steps=0))
    times = []
    with scratch_folder() as folder:
        for number in range(SAVE_SAMPLES):
            start = time.monotonic()
            with_ddp.save(folder, number, model, optimizer)
            times.append(time.monotonic() - start)
    return statistics.median(times)


@dataclass(frozen=True)
class CheckpointCosts:
    """Predicts what a checkpoint period costs DDP, if a kill is as likely at any point of it."""

    save_seconds: float
    step_seconds: float
    steps_between_kills: int

    def lost_for_each_kill(self, period: int) -> float:
        """Returns the time of the saves, and of the whole steps that are made again."""
        saves = self.steps_between_kills / period
        return saves * self.save_seconds + (period - 1) / 2 * self.step_seconds

    @property
    def best_period(self) -> int:
        """The period is at least 2, so that some steps show the pace without a save."""
        return min(range(2, self.steps_between_kills + 3), key=self.lost_for_each_kill)

    def describe(self) -> str:
        best = self.best_period
        periods = sorted({1, best // 2, best, 2 * best, 4 * best})
        costs = ", ".join(f"{self.lost_for_each_kill(each):.1f} s at {each}" for each in periods)
        return (
            f"DDP saves every {best} steps. A save takes {milliseconds(self.save_seconds)} ms, so "
            f"the saves and the repeated steps are expected to cost for each kill, by period: "
            f"{costs}."
        )


def estimate_checkpoint_costs(workload: Workload, undisturbed: Timeline) -> CheckpointCosts:
    # A restart repeats the start-up, but for torchrun's own, which is about one trainer's.
    restart = undisturbed.startup_seconds * workload.trainers / (workload.trainers + 1)
    steps = max(1, round((KILL_EVERY_SECONDS - restart) / undisturbed.step_seconds))
    save_seconds = run_in_worker(lambda: time_save(workload))
    return CheckpointCosts(save_seconds, undisturbed.step_seconds, steps)


def measure(name: str, workload: Workload, options: Options, section: Section) -> Timeline:
    """Adds one system to the section, and returns its run with kills."""
    title = SYSTEMS[name].title
    progress(f"kills: {title}, undisturbed")
    undisturbed = make_run(name, workload, options.programs, None)
    save_every = 0
    if name == "ddp":
        costs = estimate_checkpoint_costs(workload, undisturbed)
        save_every = costs.best_period
        section.caption += f" {costs.describe()}"
    progress(f"kills: {title}, with kills")
    # Each kill is in the middle of its period, so that a run has its fair share of them.
    first_kill = 1 if options.rehearse else KILL_EVERY_SECONDS / 2
    killed = make_run(name, workload, options.programs, first_kill, save_every)
    if not killed.kills:
        raise TrialError("it finished before the first kill; give it more --steps")
    if name == "ddp":
        section.caption += f" Its restarts alone cost it {killed.restart_seconds:.1f} s."
    lost = [killed.seconds - undisturbed.seconds, killed.lost_seconds]
    lost.append(killed.lost_seconds / len(killed.kills))
    section.rows.append(
        [
            title,
            milliseconds(undisturbed.step_seconds),
            f"{undisturbed.seconds:.1f}",
            f"{killed.seconds:.1f}",
            str(len(killed.kills)),
            *(f"{seconds:.1f}" for seconds in lost),
        ]
    )
    section.measurements[title] = {
        label: {
            "seconds": each.seconds,
            "lost_seconds": each.lost_seconds,
            "step_seconds": each.step_seconds,
            "save_every": each.task.save_every,
            "kills": [kill - each.start for kill in each.kills],
            "samples_by_time": [(it.end - each.start, it.samples) for it in each.steps],
        }
        for label, each in (("undisturbed", undisturbed), ("killed", killed))
    }
    return killed


def run(options: Options) -> Section:
    planned = replace(KILLS, timed_steps=REHEARSAL_STEPS) if options.rehearse else KILLS
    workload = options.adjust(planned)
    section = Section(
        caption=(
            f"The time to finish {workload.timed_steps * workload.trainers:,} samples, with one "
            f"trainer killed every {KILL_EVERY_SECONDS} s: {workload.describe()}."
        ),
        columns=COLUMNS,
    )
    lost = {}
    for name in (name for name in SYSTEMS if name in options.systems):
        try:
            lost[name] = measure(name, workload, options, section).lost_seconds
        except (TrialError, OSError) as error:
            section.rows.append([SYSTEMS[name].title, "**failed**"])
            section.failures.append(f"{SYSTEMS[name].title} failed on kills: {error}")
    for peer, target in TARGETS.items():
        if {"stepwell", peer} <= lost.keys():
            measure_name = f"Time lost, against {SYSTEMS[peer].title}"
            # Noise can make a small loss negative, which must not turn the ratio's sign.
            ratio = max(lost["stepwell"], 0) / max(lost[peer], POLL_SECONDS)
            section.verdicts.append(Verdict(measure_name, ratio, "at most", target))
    return section
