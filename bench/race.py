"""Races the systems on one workload, and tabulates the result.

In its heats each tries all of its candidate settings. Stepwell and the fastest peers, whose ratio
is the figure, then take short turns in a final, so that a slow spell on the machine falls on all.
"""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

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
    "Best heat, ms",
    "Speed against fastest peer",
    "Optimizer state in a trainer, MiB",
    "All processes' memory, MiB",
    "Largest weight error",
    "Settings",
]

# What has won the heats in this run. A clip changes no peer's exchange, so it needs no trials.
BEST_SETTINGS: dict[tuple[object, ...], Settings] = {}


@dataclass
class Entrant:
    system: System
    heats: list[Trial] = field(default_factory=list)  # the fastest first
    final: Trial | None = None
    failure: str | None = None

    @property
    def trial(self) -> Trial:
        return self.final or self.heats[0]

    @property
    def seconds(self) -> float:
        return self.trial.seconds

    def run_heats(self, course: Course) -> None:
        workload, title = course.workload, self.system.tuned_as or self.system.title
        key = (title, workload.model, workload.link_rate, workload.bf16)
        candidates = (BEST_SETTINGS[key],) if key in BEST_SETTINGS else self.system.candidates
        try:
            trials = [course.run(self.system, settings) for settings in candidates]
        except TrialError as error:
            self.failure = f"{self.system.title} failed: {error}"
            progress(f"  {'failed':>12}  {self.system.title}")
            return
        self.heats = sorted(trials, key=lambda trial: trial.seconds)
        BEST_SETTINGS[key] = self.trial.settings

    def row(self, peer: "Entrant | None") -> list[str]:
        if self.failure:
            return [self.system.title, "**failed**"]
        heat = self.heats[0]  # it had the machine's memory to itself
        return [
            self.system.title,
            milliseconds(self.seconds),
            milliseconds(heat.seconds) if self.final else "",
            f"{peer.seconds / self.seconds:.2f}x" if peer else "",
            f"{heat.state_bytes / 2**20:,.1f}",
            mebibytes(heat.memory_bytes),
            "" if self.system.role == "floor" else f"{self.trial.error:.0e}",
            spell(heat.settings),
        ]

    def measurements(self) -> dict[str, object]:
        return {"heats": list(map(asdict, self.heats)), "final": self.final and asdict(self.final)}


@dataclass(frozen=True)
class Race:
    workload: Workload
    entrants: dict[str, Entrant]

    def rank(self, names: Collection[str]) -> list[Entrant]:
        """The fastest first, and finalists before the rest."""
        whole = [each for name, each in self.entrants.items() if name in names and not each.failure]
        return sorted(whole, key=lambda entrant: (entrant.final is None, entrant.seconds))

    def fastest(self, names: Collection[str]) -> Entrant | None:
        return next(iter(self.rank(names)), None)

    def run_final(self, programs: Path) -> None:
        workload = replace(self.workload, turns=self.workload.rounds)
        finalists = [*self.rank(["stepwell", "floor"]), *self.rank(PEERS)[: workload.finalists]]
        with lay_course(workload, programs) as course:
            trials = course.run_in_turns([(each.system, each.trial.settings) for each in finalists])
        for finalist, trial in zip(finalists, trials, strict=True):
            finalist.final = trial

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
            f"{place}. {note} The median step.",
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
            entrant.run_heats(course)
    if workload.rounds > 1:
        race.run_final(options.programs)
    return race
