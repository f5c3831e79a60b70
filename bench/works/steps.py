"""The works that compare whole steps on one machine with the peers', and the target of each."""

from dataclasses import replace

from bench.comparison import PEERS, compare_systems
from bench.gpt import TOKENS, Gpt
from bench.options import Options
from bench.report import Section
from bench.systems import MUON_SYSTEMS, SYSTEMS
from bench.workload import HOST, HOST_MUON, LINKS, TINY, Workload

ONE_MACHINE_ROWS = ["stepwell", "stepwell-grpc", *PEERS, "floor"]
GPT_ROWS = ["stepwell", *PEERS, "floor"]
GPT = Workload(Gpt(**vars(LINKS.model)), timed_steps=3, rounds=12)
# Only a real forward has anything to overlap.
OVERLAPS = ({"overlap_forward": False}, {"overlap_forward": True})
GPT_SYSTEMS = SYSTEMS | {"stepwell": replace(SYSTEMS["stepwell"], candidates=OVERLAPS)}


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


def run_gpt(options: Options) -> Section:
    comparison = compare_systems(options.adjust(GPT), GPT_ROWS, options, GPT_SYSTEMS)
    return comparison.tabulate(
        f"It is a real GPT, with {TOKENS} tokens a trainer.", comparison.judge(1)
    )
