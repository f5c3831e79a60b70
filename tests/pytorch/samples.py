"""The docs' code blocks, and the preludes that give them what their pages take for granted."""

import contextlib
import io
import os
import re
import textwrap
import traceback
from typing import NamedTuple
from unittest import mock

import safetensors.torch
import torch
from torch import nn

import stepwell
from harness import ROOT
from pytorch.processes import pause

FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def find_blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        found = list(FENCED.finditer(text))
        assert 2 * len(found) == text.count("```"), f"{page} has a fence that is not understood"
        for match in found:
            line = text.count("\n", 0, match.start(2)) + 1
            yield Block(page.name, line, match[1], textwrap.dedent(match[2]))


class Model(nn.Module):
    """A model that returns a loss, and has the tensor of examples/gpt.py that the pages name."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 4))

    def forward(self, batch):
        return self.head(batch).square().mean()


def python_prelude(block):
    model = Model()
    adamw = torch.optim.AdamW(model.parameters())
    batches = torch.randn(12, 2, 32)
    names = {module.__name__: module for module in (contextlib, io, safetensors, stepwell, torch)}
    names |= {"model": model, "adamw": adamw, "batches": batches, "loss": 0.5}
    names |= {"rank": 0, "steps": 3, "epochs": 2}
    names |= {"rate_at": lambda step: 0.1 / (step + 1), "dataset": batches[:, 0]}
    if not re.search(r"^ *optimizer = ", block.code, re.M):
        names["optimizer"] = stepwell.ShardedOptimizer(model, adamw, job=f"prelude of {block}")
        names["scheduler"] = torch.optim.lr_scheduler.StepLR(names["optimizer"], 1)
    names["DataLoader"] = torch.utils.data.DataLoader
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    return names


def run_python(blocks, folder):
    """Run the blocks, pausing after each, and return each block's weights or traceback."""
    os.chdir(folder)
    outcomes = {}
    for block in blocks:
        try:
            with mock.patch.dict(os.environ, STEPWELL_JOB=str(block)):
                outcomes[block] = run_block(block)
        except Exception:
            outcomes[block] = traceback.format_exc()
        pause()
    return outcomes


def run_block(block):
    names = python_prelude(block)
    # There is one trainer here. test_lightning.py runs its page's sample with both.
    code = "\n" * (block.line - 1) + re.sub(r"\b(devices|min_trainers)=\d+", r"\1=1", block.code)
    try:
        exec(compile(code, block.page, "exec"), names)
    finally:
        for value in names.values():
            if isinstance(value, torch.optim.Optimizer) and hasattr(value, "close"):
                value.close()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    return names["model"].state_dict()


C_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <stepwell.h>

#define MUST(call) ((call) == STEPWELL_OK || (fputs(status.message, stderr), exit(1), 0))

static int compute_gradients(void)
{
    static int left = 3;
    return left--;
}

enum { layers = 1 };
#define next_batch compute_gradients
#define forward(layer) (void)(layer)
#define backward(layer) (void)(layer)

static bool sample(void)
{
    static float weight[4 * 32], gradient[4 * 32];
    void *weights[] = {weight};
    const void *gradients[] = {gradient};
    uint64_t shape[] = {4, 32}, position = 0;
    stepwell_report report = {.size = sizeof report};
    stepwell_options options = {
        .size = sizeof options, .rule = "sgd", .job = "prelude", .report = &report};
    stepwell_tensor tensor = {
        .size = sizeof tensor, .name = "head.1.weight", .shape = shape, .dimensions = 2};
    stepwell_arrays arrays = {.size = sizeof arrays, .weights = weights, .gradients = gradients};
    stepwell_trainer *trainer, *reader;
    stepwell_status status;
    MUST(stepwell_open(&options, &trainer, &status));
    MUST(stepwell_add_tensor(trainer, &tensor, &status));
    MUST(stepwell_join(trainer, &arrays, &status));
    MUST(stepwell_step(trainer, &arrays, &status));
    {
%s
    }
    stepwell_close(trainer);
    return true;
}

int main(void)
{
    return !sample();
}
"""


def c_program(code):
    """Return the samples as a program, with the checks of results that they leave out."""
    return C_PROGRAM % re.sub(r"(?m)^ *(stepwell_\w+\([^;]*&status\));", r"MUST(\1);", code)


CMAKE_PRELUDE = """
cmake_minimum_required(VERSION 3.22)
project(sample C)
add_executable(trainer trainer.c)
"""

SHELL_PRELUDE = """
set -euo pipefail
stop_servers() { for server in $(jobs -p); do kill "$server"; wait "$server"; done; }
trap stop_servers EXIT
"""


def shell_script(code):
    """A server goes to the background, on the address of the host that its comment names."""
    code = re.sub(r"0\.0\.0\.0(.*# on (host-\w))", r"\2\1", code.replace("\\\n", ""))
    return SHELL_PRELUDE + re.sub(r"^(stepwell-server [^#&\n]*).*", r"\1 &", code, flags=re.M)
