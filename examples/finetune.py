"""Fine-tunes distilgpt2 on Python's manual, with a clip, a moving average and checkpoints.

    stepwell local --shards 2 -- torchrun --nproc-per-node 2 examples/finetune.py FOLDER

Run it again, and it goes on from the checkpoint in FOLDER. It needs `pip install transformers`.
It is an ordinary single-process script but for one line, marked in main().
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepwell

NAME = "distilbert/distilgpt2"
CONTEXT = 64  # tokens in a passage
BATCH = 2  # passages in each trainer's step
RANK = int(os.environ.get("RANK", "0"))


def read_passages() -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return tokens.unfold(0, CONTEXT, CONTEXT)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 through Stepwell.")
    parser.add_argument("folder", type=Path, help="for checkpoints")
    parser.add_argument("--steps", type=int, default=100, help="(default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    passages = read_passages()
    held_out, passages = passages[:8], passages[8:]
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(NAME).train()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    # ---- The Stepwell line. ----
    optimizer = stepwell.ShardedOptimizer(model, optimizer)

    def gather(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "average": average, "step": step}

    first = 0
    if (arguments.folder / ".metadata").exists():
        saved = gather(0)
        dcp.load(saved, checkpoint_id=arguments.folder, no_dist=True)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    for step in range(first, arguments.steps):
        torch.manual_seed(1000 * step + RANK)  # for the passages, and for dropout
        batch = passages[torch.randint(len(passages), (BATCH,))]
        loss = model(batch, labels=batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
        if RANK == 0:
            print(f"step {step + 1:4}   loss {loss.item():.5f}   norm {norm:.4f}", flush=True)

    if RANK == 0 and first < arguments.steps:
        dcp.save(gather(arguments.steps), checkpoint_id=arguments.folder, no_dist=True)
        with torch.no_grad():
            print(f"the average's held-out loss {average(held_out, labels=held_out).loss:.5f}")


if __name__ == "__main__":
    main()
