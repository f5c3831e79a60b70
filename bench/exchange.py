"""Races the systems on one training work, and tabulates the result.

The systems take turns, round after round, so that a slow spell on the machine falls on them all.
In the first round each tries all of its candidate settings; it then keeps the fastest.
"""

import dataclasses
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from bench.options import Options
from bench.processes import TrialError
from bench.reference import TOLERANCE, reference_weights
from bench.report import Section, progress
from bench.systems import SYSTEMS, Settings, System
from bench.trial import Trial, run_trial
from bench.works import Work

COLUMNS = [
    "System",
    "Step, ms",
    "Rounds, ms",
    "Speed against fastest peer",
    "Optimizer state in a trainer, MiB",
    "Trainer's peak memory, MiB",
    "Largest weight error",
    "Settings",
]


@dataclass
class Entrant:
    system: System
    rounds: list[Trial] = field(default_factory=list)
    outrun: list[Trial] = field(default_factory=list)  # the settings that lost the first round
    failure: str | None = None

    @property
    def median_seconds(self) -> float:
        return statistics.median(each for trial in self.rounds for each in trial.step_seconds)


def spell(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def run_checked_trial(
    work: Work, system: System, settings: Settings, reference: Path, options: Options
) -> Trial:
    trial = run_trial(work, system, settings, reference, options)
    progress(f"  {trial.median_seconds * 1e3:9.2f} ms  {system.title}  {spell(settings)}")
    if trial.error is not None and trial.error > TOLERANCE:
        raise TrialError(
            f"a weight is {trial.error:.1e} from torch.optim's; {TOLERANCE} is allowed"
        )
    return trial


def take_turn(entrant: Entrant, work: Work, reference: Path, options: Options) -> None:
    system = entrant.system
    candidates = [entrant.rounds[0].settings] if entrant.rounds else system.candidates
    try:
        trials = [run_checked_trial(work, system, each, reference, options) for each in candidates]
    except (TrialError, OSError) as error:
        entrant.failure = f"{system.title} failed on {work.name}: {error}"
        progress(f"  {'failed':>12}  {system.title}")
        return
    fastest, *slower = sorted(trials, key=lambda trial: trial.median_seconds)
    entrant.rounds.append(fastest)
    entrant.outrun += slower


def race(work: Work, options: Options) -> list[Entrant]:
    entrants = [Entrant(system) for name, system in SYSTEMS.items() if name in options.systems]
    with tempfile.TemporaryDirectory(prefix="stepwell-bench-") as folder:
        progress(f"{work.name}: working out the reference weights")
        reference = Path(folder) / "reference.pt"
        torch.save(reference_weights(work), reference)
        for index in range(options.rounds):
            progress(f"{work.name}: round {index + 1} of {options.rounds}")
            for entrant in reversed(entrants) if index % 2 else entrants:
                if entrant.failure is None:
                    take_turn(entrant, work, reference, options)
    return entrants


def table_row(entrant: Entrant, peer_seconds: float | None) -> list[str]:
    if entrant.failure:
        return [entrant.system.title, "**failed**", *[""] * (len(COLUMNS) - 2)]
    rounds = entrant.rounds
    errors = [trial.error for trial in rounds if trial.error is not None]
    return [
        entrant.system.title,
        f"{entrant.median_seconds * 1e3:,.1f}",
        " / ".join(f"{trial.median_seconds * 1e3:,.1f}" for trial in rounds),
        f"{peer_seconds / entrant.median_seconds:.2f}x" if peer_seconds else "",
        f"{max(trial.state_bytes for trial in rounds) / 2**20:,.1f}",
        f"{max(trial.peak_bytes for trial in rounds) / 2**20:,.0f}",
        f"{max(errors):.0e}" if errors else "",
        spell(rounds[0].settings),
    ]


def measurements(entrant: Entrant) -> dict[str, object]:
    return {
        "median_seconds": None if entrant.failure else entrant.median_seconds,
        "rounds": [dataclasses.asdict(trial) for trial in entrant.rounds],
        "outrun": [dataclasses.asdict(trial) for trial in entrant.outrun],
    }


def run_exchange(work: Work, options: Options) -> Section:
    work = dataclasses.replace(work, timed_steps=options.steps or work.timed_steps)
    entrants = race(work, options)
    peers = [each for each in entrants if each.system.role == "peer" and each.failure is None]
    peer_seconds = min((peer.median_seconds for peer in peers), default=None)
    return Section(
        caption=(
            f"One AdamW step: {work.describe()} of one thread each. Stepwell's optimizer state is "
            f"in its shards ({options.shards}), which share the same cores. A trainer's memory "
            "includes what it shares with them. "
            f"Median of {options.rounds} x {work.timed_steps} steps."
        ),
        columns=COLUMNS,
        rows=[table_row(entrant, peer_seconds) for entrant in entrants],
        measurements={entrant.system.title: measurements(entrant) for entrant in entrants},
        failures=[entrant.failure for entrant in entrants if entrant.failure],
    )
