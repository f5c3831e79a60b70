"""The works that compare whole steps with the peers', and the target of each."""

import statistics
from dataclasses import replace

from bench.comparison import PEERS, Comparison, compare_systems
from bench.deployment import Trainer, deploy
from bench.gpt import TOKENS, Gpt
from bench.network import crossing_seconds
from bench.options import Options
from bench.report import Section, Verdict, milliseconds
from bench.systems import MUON_SYSTEMS, SYSTEMS
from bench.workload import HOST, HOST_MUON, LINKS, TINY, Workload

ONE_MACHINE_ROWS = ["stepwell", "stepwell-grpc", *PEERS, "floor"]
GPT_ROWS = ["stepwell", *PEERS, "floor"]
SHARDING_PEERS = ["zero", "oss", "fsdp2"]
GPT = Workload(Gpt(**vars(LINKS.model)), timed_steps=3, rounds=12)
GPT_LINKS = replace(LINKS, model=GPT.model, timed_steps=3, rounds=6, finalists=1, fusion_kib=256)
# Only a real forward has anything to overlap.
OVERLAPS = ({"overlap_forward": False}, {"overlap_forward": True})
GPT_SYSTEMS = SYSTEMS | {"stepwell": replace(SYSTEMS["stepwell"], candidates=OVERLAPS)}


def tabulate_links(comparison: Comparison, note: str, verdicts: list[Verdict]) -> Section:
    section = comparison.tabulate(note, verdicts)
    for result in comparison.results.values():
        if result.system.role == "stepwell" and not result.failure:
            floor = comparison.workload.floor_seconds(colocated=result.system.colocated)
            title = f"Link's floor, {floor / result.seconds:.0%} reached: {result.system.title}"
            section.rows.append([title, milliseconds(floor)])
    return section


def run_host(options: Options) -> Section:
    comparison = compare_systems(options.adjust(HOST), ONE_MACHINE_ROWS, options)
    return comparison.tabulate("Memory counts a shared page once.", comparison.judge(3))


def run_tiny(options: Options) -> Section:
    comparison = compare_systems(options.adjust(TINY), ONE_MACHINE_ROWS, options)
    return comparison.tabulate("The time is nearly all overhead.", comparison.judge(2))


def run_muon(options: Options) -> Section:
    comparison = compare_systems(options.adjust(HOST_MUON), MUON_SYSTEMS, options, MUON_SYSTEMS)
    verdicts = comparison.judge(1.5, peers=["ddp"]) + comparison.judge(1, peers=["zero"])
    note = "AdamW steps the embeddings and vectors, and every system multiplies in float32."
    return comparison.tabulate(note, verdicts)


def run_links(options: Options) -> Section:
    comparison = compare_systems(
        options.adjust(LINKS), ["stepwell", "stepwell-colocated", *PEERS], options
    )
    verdicts = comparison.judge(1.35) + comparison.judge(1, "stepwell-colocated", SHARDING_PEERS)
    return tabulate_links(comparison, "Co-located, each is on a trainer's host instead.", verdicts)


def run_links_bf16(options: Options) -> Section:
    comparison = compare_systems(
        options.adjust(replace(LINKS, bf16=True)), ["stepwell", "ddp"], options
    )
    note = "Gradients and weights travel as bfloat16, and DDP has its bf16 compression hook."
    return tabulate_links(comparison, note, comparison.judge(1.35))


def run_links_clip(options: Options) -> Section:
    comparison = compare_systems(
        options.adjust(replace(LINKS, clipped=True, early="push")), ["stepwell", *PEERS], options
    )
    return tabulate_links(
        comparison, "Every step is clipped.", comparison.judge(1, peers=SHARDING_PEERS)
    )


def run_gpt(options: Options) -> Section:
    comparison = compare_systems(options.adjust(GPT), GPT_ROWS, options, GPT_SYSTEMS)
    return comparison.tabulate(
        f"It is a real GPT, with {TOKENS} tokens a trainer.", comparison.judge(1)
    )


def time_backward(workload: Workload, options: Options) -> float:
    """Returns the time of backward with no exchange, while all the trainers share the cores."""
    with deploy(workload, SYSTEMS["floor"], options.programs) as deployment:
        ranks = deployment.run(Trainer.train, {})
    timed = (step for steps in ranks for step in steps[workload.warmup_steps :])
    return statistics.median(step.backward_end - step.backward_start for step in timed)


def run_gpt_links(options: Options) -> Section:
    workload = options.adjust(GPT_LINKS)
    backward = time_backward(workload, options)
    rate = crossing_seconds(workload.wire_bytes, link_rate=1) / backward
    comparison = compare_systems(replace(workload, link_rate=rate), GPT_ROWS, options, GPT_SYSTEMS)
    note = (
        f"It is a real GPT, with {TOKENS} tokens a trainer, and crosses a link in the "
        f"{milliseconds(backward)} ms that backward takes."
    )
    return comparison.tabulate(note, comparison.judge(1))
