"""A job of several rules, through libstepwell in this process."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np
import pytest

from gpu import c_api
from harness import LIBRARY
from programs.state import crash

FROZEN = -1
RULES = ("adamw", "adafactor", "asgd")
# Each tensor's shape and group.
MODEL = {
    "bias": ((5000,), 0),
    "matrix": ((70, 90), 1),
    "averaged": ((3000,), 2),
    "late": ((40, 60), FROZEN),
}
AVERAGED, LATE = 2, 3
SHAPES = [shape for shape, _ in MODEL.values()]
MOMENTS = ("exp_avg", "exp_avg_sq", "row_var", "col_var", "ax")


def addresses(arrays):
    return [None if array is None else array.ctypes.data for array in arrays]


def blank(moment, shape):
    """Return room for a moment, at the length that stepwell.h gives it."""
    lengths = {"row_var": shape[0], "col_var": shape[-1]}
    return np.full(lengths.get(moment, np.prod(shape)), np.nan, "f")


@dataclass
class State:
    """Lists by tensor, with None for what the job lacks."""

    step: int = 0
    steps: list = field(default_factory=lambda: [0] * len(MODEL))
    weights: list = field(default_factory=lambda: [None] * len(MODEL))
    moments: dict = field(default_factory=dict)
    scalars: dict = field(default_factory=dict)
    rules: list = field(default_factory=lambda: [None] * len(MODEL))

    def for_c(self):
        moments = {name: addresses(arrays) for name, arrays in self.moments.items()}
        arguments = self.step, self.steps, addresses(self.weights), moments
        return c_api.MixedState(*arguments, scalars=self.scalars, rules=self.rules)

    def bits(self):
        lists = [self.weights, *self.moments.values()]
        arrays = [[None if array is None else array.tobytes() for array in each] for each in lists]
        return self.step, self.steps, arrays, self.scalars, self.rules


class Run:
    """A lone trainer, whose gradients depend only on the step."""

    def __init__(self, cluster, job, rules=RULES):
        options = {"address": cluster.address, "job": job, "resume": c_api.RESUME_YES}
        self.trainer = c_api.Trainer(str(LIBRARY), print, rule="sgd", **options)
        for group, rule in enumerate(rules):
            self.trainer.set_rule(group, rule)
        self.trainer.set_option("t0", 0.5, group=2)
        for name, (shape, group) in MODEL.items():
            self.trainer.add_tensor(name, shape, "float32", group)
        self.weights = [np.random.default_rng(0).random(shape, "f") for shape in SHAPES]
        self.arrays = c_api.Arrays(addresses(self.weights), [None] * len(MODEL), None)

    def close(self):
        if self.trainer:
            self.trainer.close()
        self.trainer = None

    def train(self, steps):
        for _ in range(steps):
            random = np.random.default_rng(self.trainer.report.step_count)
            gradients = [random.standard_normal(shape, "f") for shape in SHAPES]
            arrays = c_api.Arrays(addresses(self.weights), addresses(gradients), None)
            self.trainer.clip(arrays, 1.0)
            self.trainer.step(arrays)

    def restore(self, state):
        self.trainer.restore(self.arrays, state.for_c())

    def consolidate(self):
        count = len(MODEL)
        state = State(
            weights=[blank("", shape) for shape in SHAPES],
            moments={name: [blank(name, shape) for shape in SHAPES] for name in MOMENTS},
            scalars={name: [-1] * count for name in ("eta", "mu")},
        )
        filled = state.for_c()
        self.trainer.consolidate(filled)
        state.step, state.steps = filled.step_count, filled.steps[:count]
        state.rules = [rule.decode() for rule in filled.rules[:count]]
        for index, arrays in enumerate(state.moments.values()):
            kept = filled.moments[index].arrays[:count]
            arrays[:] = [array if has else None for array, has in zip(arrays, kept, strict=True)]
        for index, name in enumerate(state.scalars):
            state.scalars[name] = filled.named_scalars[index].values[:count]
        return state


@pytest.fixture(scope="module")
def shards(lasting_cluster):
    return lasting_cluster(2)


@pytest.fixture
def join(shards, cluster, request):
    """`join(cluster=shards, job=the test's name, rules=RULES)` returns a Run that has joined."""
    with ExitStack() as cleanup:

        def joined(cluster=shards, job=request.node.name, rules=RULES):
            run = cleanup.enter_context(closing(Run(cluster, job, rules)))
            try:
                run.trainer.join(run.arrays)
            except c_api.Error:
                run.close()
                raise
            return run

        yield joined


def test_each_tensor_has_the_state_of_its_own_rule(join):
    run = join()
    run.train(2)
    state = run.consolidate()
    assert state.rules == [*RULES, "adafactor"]
    assert state.steps == [2, 2, 2, 0]
    owners = {
        name: [i for i, array in enumerate(arrays) if array is not None and array.min() < np.inf]
        for name, arrays in state.moments.items()
    }
    assert owners == {"exp_avg": [0], "exp_avg_sq": [0], "row_var": [1], "col_var": [1], "ax": [2]}
    assert state.scalars["eta"] == [0, 0, np.float32(0.01 / (1 + 2e-6) ** 0.75), 0]
    assert state.scalars["mu"] == [0, 0, np.float32(1 / 1.5), 0]


def test_a_resume_on_other_shards_and_a_restore_keep_every_bit(join, saving_cluster):
    unbroken = join()
    unbroken.train(2)
    midway = unbroken.consolidate()
    unbroken.trainer.set_group(LATE, 1)
    unbroken.train(2)
    expected = unbroken.consolidate().bits()

    first = saving_cluster(3)
    saved = join(first)
    saved.train(2)
    saved.trainer.save_checkpoint()
    crash(first)
    second = saving_cluster(1)
    with pytest.raises(c_api.Error, match="'bias' with adam, but the job has adamw for it"):
        join(second, rules=("adam", *RULES[1:]))
    resumed = join(second)
    restored = join(job="restored")
    restored.restore(midway)
    for run in (resumed, restored):
        run.trainer.set_group(LATE, 1)
        run.train(2)
        assert run.consolidate().bits() == expected


def test_a_restore_gives_a_tensor_another_rule_whatever_its_moments_lengths(join):
    changed = join()
    changed.train(2)
    factored = changed.consolidate()
    other = join(job="other", rules=("adamw", "adamw", "asgd", "adafactor"))
    other.train(2)
    full = other.consolidate()

    changed.trainer.set_rule(1, "adamw")
    with pytest.raises(c_api.Error, match="'matrix' is of adafactor, but its group has adamw"):
        changed.restore(factored)
    changed.restore(full)
    assert changed.consolidate().bits() == full.bits()

    changed.trainer.set_rule(1, "adafactor")
    changed.restore(factored)
    assert changed.consolidate().bits() == factored.bits()

    # The long moments start again from zero, with nothing left of the short ones.
    for run in (changed, other):
        run.trainer.set_rule(1, "adamw")
        run.trainer.set_rule(3, "adafactor")
        run.restore(State(weights=full.weights))
        run.train(1)
    assert changed.consolidate().bits() == other.consolidate().bits()


def test_a_frozen_tensors_moments_say_which_rule_it_is_restored_under(join):
    run = join()
    moments = {"ax": [None, None, None, np.ones(SHAPES[LATE], "f")]}
    run.restore(State(moments=moments, scalars={"eta": [0.5] * 4, "mu": [1] * 4}))
    assert run.consolidate().rules[LATE] == "asgd"


def test_bad_rules_and_states_are_refused_and_leave_the_trainer_usable(join):
    run = join()
    with pytest.raises(c_api.Error, match='no update rule "lion"'):
        run.trainer.set_rule(0, "lion")
    with pytest.raises(c_api.Error, match='asgd has no option "eps"'):
        run.trainer.set_option("eps", 1, group=2)
    ax = [None, None, np.ones(SHAPES[AVERAGED], "f"), None]
    for state, cause in [
        (State(moments={"ax": ax}, scalars={"eta": [1] * 4}), "'averaged' lacks 'mu'"),
        (State(moments={"exp_avg": ax}), "'averaged': asgd has no moment 'exp_avg'"),
        (State(moments={"sum": [None] * 4}), "adamw has no moment 'sum'"),
        (State(scalars={"nu": [0] * 4}), "no rule has a scalar 'nu'"),
        (State(rules=[None, None, None, "lion"]), "'late': there is no update rule"),
    ]:
        with pytest.raises(c_api.Error) as caught:
            run.restore(state)
        assert cause in caught.value.args[1]
    run.train(1)
    assert run.consolidate().steps == [1, 1, 1, 0]
