"""Trains a small character-level GPT through Stepwell, then lets it write.

    python examples/gpt.py                                                     # one trainer
    stepwell local --shards 2 -- torchrun --nproc-per-node 2 examples/gpt.py   # two, on two shards
    python examples/gpt.py --muon                            # with Muon for the blocks' matrices

It is an ordinary single-process script but for one line, marked in train(). The rate and the data
follow from the step's number, so on a cluster STEPWELL_RESUME=1 goes on where a run was stopped.
"""

import argparse
import os
import sys
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import stepwell

CONTEXT = 32  # characters that the model sees at once
WIDTH = 96
HEADS = 4
LAYERS = 2
BATCH = 16  # passages in each trainer's step
LEARNING_RATE = 6e-3
STEPS = 1800

# A GPU each, if this machine has one for each of its trainers.
HAS_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if HAS_GPUS else "cpu"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.attention_in(hidden).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.perceptron(hidden)
        return output


class GPT(nn.Module):
    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        nn.init.normal_(self.characters.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))

    def forward(self, tokens: Tensor) -> Tensor:
        """Scores each possible next character, at each position of each passage."""
        hidden = self.characters(tokens) + self.positions[: tokens.shape[1]]
        scores: Tensor = self.head(self.blocks(hidden))
        return scores


def make_optimizers(model: GPT, *, muon: bool) -> list[torch.optim.Optimizer]:
    """Muon is for the blocks' matrices alone, so AdamW always trains the rest."""
    matrices = [each for each in model.blocks.parameters() if muon and each.dim() == 2]
    rest = [each for each in model.parameters() if not any(each is taken for taken in matrices)]
    adamw = torch.optim.AdamW(rest, lr=LEARNING_RATE, betas=(0.9, 0.99))
    if not muon:
        return [adamw]
    return [torch.optim.Muon(matrices, lr=LEARNING_RATE, adjust_lr_fn="match_rms_adamw"), adamw]


def train(model: GPT, tokens: Tensor, steps: int, *, muon: bool = False) -> int:
    """Returns this trainer's rank."""
    # ---- The Stepwell line. Each step now averages all trainers' gradients, on the shards. ----
    optimizer = stepwell.ShardedOptimizer(model, make_optimizers(model, muon=muon))

    if optimizer.rank == 0:
        size = sum(parameter.numel() for parameter in model.parameters())
        show(f"Training {size:,} parameters on {len(tokens):,} characters, on {DEVICE}")
    passages = tokens.unfold(0, CONTEXT + 1, 1)
    progress = Progress(steps)
    for step in range(optimizer.step_count, steps):
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min((step + 1) / (0.05 * steps), 1 - step / steps)
        # Each trainer draws passages of its own.
        generator = torch.Generator().manual_seed(step * optimizer.world_size + optimizer.rank)
        batch = passages[torch.randint(len(passages), (BATCH,), generator=generator)].to(DEVICE)
        scores = model(batch[:, :-1])
        loss = functional.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if optimizer.rank == 0:
            progress.record(step + 1, loss.item())
    optimizer.close()
    return optimizer.rank


class Progress:
    """Shows the mean loss since its last line: after the first step, then about 15 times more."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.losses: list[float] = []
        self.start = time.monotonic()

    def record(self, step: int, loss: float) -> None:
        self.losses.append(loss)
        if step in (1, self.steps) or step % max(1, self.steps // 15) == 0:
            mean = sum(self.losses) / len(self.losses)
            seconds = time.monotonic() - self.start
            show(f"step {step:5}/{self.steps}   loss {mean:.3f}   {seconds:3.0f} s")
            self.losses.clear()


@torch.no_grad()
def sample(model: GPT, prompt: list[int], length: int, temperature: float = 0.6) -> list[int]:
    tokens = list(prompt)
    while len(tokens) < length:
        scores = model(torch.tensor([tokens[-CONTEXT:]], device=DEVICE))[0, -1]
        tokens.append(int(torch.multinomial(torch.softmax(scores / temperature, dim=0), 1)))
    return tokens


def show(line: str) -> None:
    # The text may have characters that the terminal lacks.
    encoding = sys.stdout.encoding
    print(line.encode(encoding, "replace").decode(encoding), flush=True)


def python_manual() -> str:
    """The prose of the reference that comes with Python, without its headings, tables and code."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    paragraphs = dict.fromkeys(" ".join(block.split()) for block in blocks)  # each one only once
    return " ".join(each for each in paragraphs if each[:1].isupper() and each.endswith("."))


def read_text(name: str) -> str:
    try:
        text = Path(name).read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        message = f"cannot read {name}: {error.strerror}; give the path of a text file"
        raise argparse.ArgumentTypeError(message) from error
    except UnicodeDecodeError as error:
        message = f"{name} is not UTF-8 text (at byte {error.start}); save it again as UTF-8"
        raise argparse.ArgumentTypeError(message) from error
    if len(text) <= CONTEXT:
        message = f"{name} is too short: {len(text)} characters; give more than {CONTEXT}"
        raise argparse.ArgumentTypeError(message)
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small GPT through Stepwell.")
    parser.add_argument(
        "--text", type=read_text, metavar="FILE", help="UTF-8 text (default: Python's manual)"
    )
    parser.add_argument("--steps", type=int, default=STEPS, help="(default: %(default)s)")
    parser.add_argument("--muon", action="store_true", help="train with Muon beside AdamW")
    arguments = parser.parse_args()
    if arguments.muon and not hasattr(torch.optim, "Muon"):
        parser.error("--muon needs PyTorch 2.9 or newer")
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    text = arguments.text or python_manual()
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    tokens = torch.tensor([codes[character] for character in text])

    torch.manual_seed(0)
    model = GPT(len(alphabet)).to(DEVICE)
    if train(model, tokens, arguments.steps, muon=arguments.muon) == 0:
        written = "".join(alphabet[code] for code in sample(model, tokens[:4].tolist(), 500))
        show("\nThe model writes:\n")
        for line in written.splitlines():
            show(textwrap.fill(line, 80))


if __name__ == "__main__":
    main()
