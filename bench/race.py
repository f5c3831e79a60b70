"""Races the systems on one workload, and tabulates the result.

In the first round each tries all of its candidate settings. Stepwell and the fastest peer, whose
ratio is the figure, then take turns, so that a slow spell on the machine falls on both.
"""

import statistics
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field

from bench.options import Options
from bench.processes import TrialError
from bench.report import Section, Verdict, mebibytes, milliseconds, progress
from bench.systems import SYSTEMS, Settings, System
from bench.trial import Course, Trial, lay_course, spell
from bench.workload import Workload

PEERS = [name for name, system in SYSTEMS.items() if system.role == "peer"]
COLUMNS = [
    "System",
    "Step, ms",
    "Rounds, ms",
    "Speed against fastest peer",
    "Optimizer state in a trainer, MiB",
    "All processes' memory, MiB",
    "Largest weight error",
    "Settings",
]

# What has won a first round in this run. A clip changes no peer's exchange, so it needs no trials.
BEST_SETTINGS: dict[tuple[object, ...], Settings] = {}


@dataclass
class Entrant:
    system: System
    rounds: list[Trial] = field(default_factory=list)
    outrun: list[Trial] = field(default_factory=list)  # the settings that lost the first round
    failure: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(each for trial in self.rounds for each in trial.step_seconds)

    def take_turn(self, course: Course) -> None:
        workload, title = course.workload, self.system.tuned_as or self.system.title
        key = (title, workload.model, workload.link_rate, workload.bf16)
        candidates = (BEST_SETTINGS[key],) if key in BEST_SETTINGS else self.system.candidates
        try:
            trials = [course.run(self.system, settings) for settings in candidates]
        except TrialError as error:
            self.failure = f"{self.system.title} failed: {error}"
            progress(f"  {'failed':>12}  {self.system.title}")
            return
        best, *slower = sorted(trials, key=lambda trial: trial.seconds)
        BEST_SETTINGS[key] = best.settings
        self.rounds.append(best)
        self.outrun += slower

    def row(self, peer: "Entrant | None") -> list[str]:
        if self.failure:
            return [self.system.title, "**failed**"]
        return [
            self.system.title,
            milliseconds(self.seconds),
            " / ".join(milliseconds(trial.seconds) for trial in self.rounds),
            f"{peer.seconds / self.seconds:.2f}x" if peer else "",
            f"{max(trial.state_bytes for trial in self.rounds) / 2**20:,.1f}",
            mebibytes(max(trial.memory_bytes for trial in self.rounds)),
            "" if self.system.role == "floor" else f"{max(it.error for it in self.rounds):.0e}",
            spell(self.rounds[0].settings),
        ]

    def measurements(self) -> dict[str, object]:
        return {"rounds": list(map(asdict, self.rounds)), "outrun": list(map(asdict, self.outrun))}


@dataclass(frozen=True)
class Race:
    workload: Workload
    entrants: dict[str, Entrant]

    def fastest(self, names: Collection[str]) -> Entrant | None:
        whole = [each for name, each in self.entrants.items() if name in names and not each.failure]
        return min(whole, key=lambda entrant: entrant.seconds, default=None)

    def judge(
        self, target: float, name: str = "stepwell", peers: Collection[str] = PEERS
    ) -> list[Verdict]:
        """Compares one system with the fastest of `peers`, if both ran. A tie does not beat 1."""
        ours, peer = self.fastest([name]), self.fastest(peers)
        if not ours or not peer:
            return []
        measure = f"{ours.system.title}: speed against {peer.system.title}"
        ratio = peer.seconds / ours.seconds
        return [Verdict(measure, ratio, "over" if target == 1 else "at least", target)]

    def tabulate(self, note: str, verdicts: list[Verdict]) -> Section:
        workload, entrants = self.workload, self.entrants.values()
        place = "hosts of their own" if workload.link_rate else "the same machine"
        return Section(
            f"One AdamW step: {workload.describe()}. Stepwell's {workload.shards} shards are on "
            f"{place}. {note} Median of {workload.timed_steps} steps a round.",
            COLUMNS,
            [entrant.row(self.fastest(PEERS)) for entrant in entrants],
            {entrant.system.title: entrant.measurements() for entrant in entrants},
            [entrant.failure for entrant in entrants if entrant.failure],
            verdicts,
        )


def run_race(
    workload: Workload, names: Iterable[str], options: Options, systems: dict[str, System] = SYSTEMS
) -> Race:
    entrants = {name: Entrant(systems[name]) for name in names if name in options.systems}
    race = Race(workload, entrants)
    with lay_course(workload, options.programs) as course:
        for entrant in entrants.values():
            entrant.take_turn(course)
        for _ in range(1, workload.rounds):
            for finalist in filter(None, (race.fastest(["stepwell"]), race.fastest(PEERS))):
                finalist.take_turn(course)
    return race
