"""The works that race whole steps against the peers, and the target of each."""

import statistics
from dataclasses import replace

from bench.gpt import TOKENS, Gpt
from bench.network import crossing_seconds
from bench.options import Options
from bench.race import PEERS, Race, run_race
from bench.report import Section, Verdict, milliseconds
from bench.stage import Trainer, set_stage
from bench.systems import SYSTEMS
from bench.workload import HOST, LINKS, TINY, Workload

EVERYONE = ["stepwell", *PEERS, "floor"]
SHARDING_PEERS = ["zero", "oss", "fsdp2"]
GPT = Workload(Gpt(**vars(LINKS.model)), timed_steps=3, rounds=12)
GPT_LINKS = replace(LINKS, model=GPT.model, timed_steps=3, rounds=6, finalists=1, fusion_kib=256)
# Only a real forward has anything to overlap.
OVERLAPS = ({"overlap_forward": False}, {"overlap_forward": True})
GPT_SYSTEMS = SYSTEMS | {"stepwell": replace(SYSTEMS["stepwell"], candidates=OVERLAPS)}


def tabulate_links(race: Race, note: str, verdicts: list[Verdict]) -> Section:
    section = race.tabulate(note, verdicts)
    for entrant in race.entrants.values():
        if entrant.system.role == "stepwell" and not entrant.failure:
            floor = race.workload.floor_seconds(colocated=entrant.system.colocated)
            title = f"Link's floor, {floor / entrant.seconds:.0%} reached: {entrant.system.title}"
            section.rows.append([title, milliseconds(floor)])
    return section


def run_host(options: Options) -> Section:
    race = run_race(options.adjust(HOST), ["stepwell", "stepwell-grpc", *PEERS, "floor"], options)
    return race.tabulate("Memory counts a shared page once.", race.judge(3))


def run_tiny(options: Options) -> Section:
    race = run_race(options.adjust(TINY), ["stepwell", "stepwell-grpc", *PEERS, "floor"], options)
    return race.tabulate("The time is nearly all overhead.", race.judge(2))


def run_links(options: Options) -> Section:
    race = run_race(options.adjust(LINKS), ["stepwell", "stepwell-colocated", *PEERS], options)
    verdicts = race.judge(1.35) + race.judge(1, "stepwell-colocated", SHARDING_PEERS)
    return tabulate_links(race, "Co-located, each is on a trainer's host instead.", verdicts)


def run_links_bf16(options: Options) -> Section:
    race = run_race(options.adjust(replace(LINKS, bf16=True)), ["stepwell", "ddp"], options)
    note = "Gradients and weights travel as bfloat16, and DDP has its bf16 compression hook."
    return tabulate_links(race, note, race.judge(1.35))


def run_links_clip(options: Options) -> Section:
    race = run_race(
        options.adjust(replace(LINKS, clipped=True, early="push")), ["stepwell", *PEERS], options
    )
    return tabulate_links(race, "Every step is clipped.", race.judge(1, peers=SHARDING_PEERS))


def run_gpt(options: Options) -> Section:
    race = run_race(options.adjust(GPT), EVERYONE, options, GPT_SYSTEMS)
    return race.tabulate(f"It is a real GPT, with {TOKENS} tokens a trainer.", race.judge(1))


def time_backward(workload: Workload, options: Options) -> float:
    """With no exchange, while all the trainers share the cores."""
    with set_stage(workload, SYSTEMS["floor"], options.programs) as stage:
        ranks = stage.run(Trainer.train, {})
    timed = (step for steps in ranks for step in steps[workload.warmup_steps :])
    return statistics.median(step.backward_end - step.backward_start for step in timed)


def run_gpt_links(options: Options) -> Section:
    workload = options.adjust(GPT_LINKS)
    backward = time_backward(workload, options)
    rate = crossing_seconds(workload.wire_bytes, link_rate=1) / backward
    race = run_race(replace(workload, link_rate=rate), EVERYONE, options, GPT_SYSTEMS)
    note = (
        f"It is a real GPT, with {TOKENS} tokens a trainer, and crosses a link in the "
        f"{milliseconds(backward)} ms that backward takes."
    )
    return race.tabulate(note, race.judge(1))
