"""Every optimizer of timm, transformers and schedulefree follows DDP, or is refused with a reason.

Only the ranks import those packages, which takes seconds.
"""

import contextlib
import copy
import io
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import stepwell
from pytorch.ddp import assert_close, values
from pytorch.recipes import assert_same_bits

STEPS = 10
# The job is left after this step, and new optimizers resume it.
RESUMED_AT = 4
REFUSED = {"timm adahessian": "differentiates the gradients"}


def find_optimizers():
    import schedulefree
    import timm.optim
    from transformers.optimization import Adafactor

    # timm lists those of apex and bitsandbytes too, which are for GPUs.
    names = timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*"])
    create = partial(timm.optim.create_optimizer_v2, lr=0.01, weight_decay=0.01)
    found = {f"timm {name}": partial(create, opt=name) for name in [*names, "lookahead_adamw"]}
    found["transformers Adafactor"] = lambda model: Adafactor(model.parameters())
    found["transformers Adafactor at a fixed rate"] = lambda model: Adafactor(
        model.parameters(), lr=0.01, beta1=0.9, relative_step=False, scale_parameter=False
    )
    for name, kind in vars(schedulefree).items():
        if isinstance(kind, type):
            found[f"schedulefree {name}"] = partial(make_schedule_free, kind)
    return found


def make_schedule_free(kind, model):
    if "Wrapper" in kind.__name__:
        return kind(torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5))
    return kind(model.parameters(), lr=0.01)


def make_model():
    torch.default_generator.manual_seed(0)
    convolution = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 4, 3), nn.Flatten()
    return nn.Sequential(*convolution, nn.Tanh(), nn.Linear(16, 4))


def train(run, name, forward, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = run.loss(forward, step)
        loss.backward()
        return loss

    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in steps:
        # Kron draws from this generator. torch.manual_seed would take as long as the step.
        torch.default_generator.manual_seed(step)
        if "Closure" in name:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def follow(run, name, make, resumed):
    """Return the weights, and whether the optimizer ran in the trainers.

    The first optimizer of each class that does is resumed, and its class is added to `resumed`.
    """
    model = make_model()
    forward, optimizer = run.wrap(model, plain := make(model))
    is_local = not run.is_ddp and isinstance(plain.state, dict)
    train(run, name, forward, optimizer, range(RESUMED_AT))
    if is_local and type(plain) not in resumed:
        resumed.add(type(plain))
        torch.save(optimizer.state_dict(), saved := io.BytesIO())
        saved.seek(0)
        make(copy.deepcopy(model)).load_state_dict(torch.load(saved))
        optimizer.close()
        torch.distributed.barrier()
        forward = model = make_model()
        optimizer = run.shard(model, make(model), job=run.last_job, resume=True)
    train(run, name, forward, optimizer, range(RESUMED_AT, STEPS))
    run.close()
    return values(model), is_local


def survey(run, left_out):
    outcomes, resumed = {}, set()
    # Kron would otherwise take a minute to compile itself.
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings(action="ignore"):
        for name, make in find_optimizers().items():
            if name in left_out:
                continue
            try:
                outcomes[name] = follow(run, name, make, resumed)
            except stepwell.Unsupported as refusal:
                outcomes[name] = str(refusal)
    return outcomes


@pytest.mark.long
def test_each_follows_ddp_or_is_refused(ranks, shared):
    # A job is cheapest to join and leave on one shard, with no shared memory and no storage. Other
    # tests run such optimizers on several shards and on both transports.
    ours = ranks.try_stepwell(survey, (), address=shared(1).address, transport="grpc")
    theirs = ranks.under_ddp(survey, REFUSED)
    for (actual, error, _), expected in zip(ours, theirs, strict=True):
        if error is not None:
            raise error
        for name, reason in REFUSED.items():
            assert reason in actual[name]
        for name, (wanted, _) in expected.items():
            with naming(name):
                weights, is_local = actual[name]
                (assert_same_bits if is_local else assert_close)(weights, wanted)
                assert all(each.isfinite().all() for each in weights.values())
    results = ((name.split()[0], ours[0].result[name][1]) for name in theirs[0])
    print(
        Counter(
            f"{package} in the {'trainers' if local else 'shards'}" for package, local in results
        )
    )
    assert len(theirs[0]) >= 90
    assert len(theirs[0]) >= 0.85 * len(ours[0].result)


@contextlib.contextmanager
def naming(name):
    try:
        yield
    except Exception as error:
        error.add_note(name)
        raise
