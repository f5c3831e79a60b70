"""An ElasticSampler in the loops that scripts write, with no faults.

The model has an element for each sample, and a step adds 1 to the elements of its batches. So the
weights count the samples, whatever the sampler believes.
"""

import collections
import contextlib
import io
import itertools
import queue
import threading

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

import stepwell
from harness import DEADLINE_SECONDS
from pytorch.custom_optimizers import OwnSGD
from pytorch.recipes import zeros
from stepwell import ElasticSampler

LENGTH = 23
SAMPLES = range(LENGTH)
AHEAD = "fetches batches ahead of the loop.*batches_per_step"


class Counter:
    """A model whose weights count the samples, with its optimizer and a sampler."""

    def __init__(self, wrap, batch_size=4, kind=torch.optim.SGD, job_keywords=(), **keywords):
        self.model = zeros(LENGTH)
        self.optimizer = wrap(self.model, kind(self.model, lr=1.0), **dict(job_keywords))
        self.sampler = ElasticSampler(self.optimizer, LENGTH, batch_size, **keywords)

    def backward(self, batch):
        (-self.model[0][torch.as_tensor(batch)].sum()).backward()

    def step(self):
        self.optimizer.step()
        self.model.zero_grad()

    def train(self, batches):
        seen = []
        for batch in batches:
            self.backward(batch)
            self.step()
            seen.append(torch.as_tensor(batch).tolist())
        return seen

    def counts(self):
        return self.model.state_dict()["0"].tolist()


def loader_of(sampler, workers=0, dataset=SAMPLES, **keywords):
    context = "fork" if workers else None
    keywords |= {"num_workers": workers, "multiprocessing_context": context}
    return DataLoader(dataset, batch_sampler=sampler, **keywords)


def prefetching(batches):
    """Stay one batch ahead, as a CUDA prefetcher and Accelerate's loader do."""
    iterator = iter(batches)
    current = next(iterator, None)
    while current is not None:
        following = next(iterator, None)
        yield current
        current = following


def buffering(batches):
    """Stay two batches ahead, with every fetch made by one line."""
    held = collections.deque()
    for batch in batches:
        held.append(batch)
        if len(held) > 2:
            yield held.popleft()
    yield from held


def ramping_up(batches):
    """Hold no batch for the first two steps, and one from then on."""
    held = collections.deque()
    for index, batch in enumerate(batches):
        held.append(batch)
        if index != 2:
            yield held.popleft()
    yield from held


def in_a_thread(batches):
    held = queue.Queue()

    def fetch():
        for batch in batches:
            held.put(batch)
        held.put(None)

    thread = threading.Thread(target=fetch)
    thread.start()
    try:
        yield from iter(lambda: held.get(timeout=DEADLINE_SECONDS), None)
    finally:
        thread.join()


# ---- Passes


def test_each_pass_is_an_epoch_in_an_order_that_the_seed_fixes(wrap, job):
    def orders(name, **keywords):
        counter = Counter(wrap, job_keywords={"job": f"{job}-{name}"}, **keywords)
        found = [counter.train(counter.sampler) for _ in range(2)]
        assert (counter.counts(), counter.sampler.epoch) == ([2] * LENGTH, 2)
        assert [len(batch) for batch in found[0]] == [4, 4, 4, 4, 4, 3]
        assert len(counter.sampler) == 6
        return [list(itertools.chain(*batches)) for batches in found]

    first, second = orders("first")
    assert first != second
    assert orders("again") == [first, second] != orders("other", seed=1)
    assert orders("plain", shuffle=False) == [list(SAMPLES)] * 2


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    "keywords", [{}, {"workers": 2}, {"workers": 1, "persistent_workers": True}], ids=str
)
def test_a_loader_delivers_the_samplers_batches_through_peeks_and_breaks(
    wrap, job, keywords, overlaps
):
    plain = Counter(wrap, job_keywords={"job": f"{job}-plain"})
    expected = plain.train(plain.sampler) + plain.train(plain.sampler)
    counter = Counter(wrap, job_keywords={"overlap_forward": overlaps})
    loader = loader_of(counter.sampler, **keywords)
    assert next(iter(loader)).tolist() == expected[0]
    seen = counter.train(batch for _, batch in zip(range(2), loader, strict=False))
    assert (counter.sampler.samples_used, counter.sampler.epochs_done) == (8, 8 / LENGTH)
    while counter.sampler.epoch < 2:
        seen += counter.train(loader)
    assert (seen, counter.counts()) == (expected, [2] * LENGTH)


@pytest.mark.parametrize("steps_first", [False, True])
def test_a_break_keeps_the_batches_of_a_pending_gradient_and_no_others(wrap, steps_first):
    counter = Counter(wrap)
    for index, batch in enumerate(counter.sampler):
        if index == 2:
            break
        counter.backward(batch)
    if steps_first:
        counter.step()
        assert counter.sampler.samples_used == 8
    counter.train(counter.sampler)
    assert counter.counts() == [1] * LENGTH


def test_a_pass_that_only_reads_uses_no_sample(wrap):
    counter = Counter(wrap)
    assert sorted(itertools.chain(*counter.sampler)) == list(SAMPLES)
    while counter.sampler.epoch < 1:
        counter.train(counter.sampler)
    assert counter.counts() == [1] * LENGTH


def test_a_batch_that_the_loop_skips_is_not_handed_out_again(wrap):
    counter = Counter(wrap, shuffle=False, batches_per_step="all")
    counter.train(batch for batch in counter.sampler if 0 not in batch)
    assert (counter.counts(), counter.sampler.epoch) == ([0] * 4 + [1] * (LENGTH - 4), 1)


@pytest.mark.parametrize("flushes", [False, True])
def test_an_epochs_last_batches_go_into_a_step_after_the_loop_or_in_the_next_pass(wrap, flushes):
    counter, passes = Counter(wrap), 0
    while counter.sampler.epoch < 2:
        passes += 1
        for index, batch in enumerate(counter.sampler):
            counter.backward(batch)
            if index % 4 == 3:
                counter.step()
        assert counter.sampler.pending_batches == 2
        assert counter.sampler.epochs_done == passes - 1 + 16 / LENGTH
        if flushes:
            counter.step()
    assert passes == 2
    unstepped = pytest.raises(stepwell.DataLoss, match=r"last batches is in no step.*epoch 1")
    with contextlib.nullcontext() if flushes else unstepped:
        counter.optimizer.close()
    assert sorted(counter.counts()) == ([2] * LENGTH if flushes else [1] * 7 + [2] * 16)


def accumulate_a_pass(counter, wrapper=iter):
    for index, batch in enumerate(wrapper(counter.sampler), 1):
        counter.backward(batch)
        if index % 4 == 0:
            counter.step()


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("after_fetching", [False, True])
def test_no_step_counts_a_batch_whose_gradient_was_cleared(wrap, after_fetching, set_to_none):
    counter = Counter(wrap)
    accumulate_a_pass(counter)
    batches = iter(counter.sampler)
    if after_fetching:
        batches = itertools.chain([next(batches)], batches)
    counter.model.zero_grad(set_to_none)
    with pytest.raises(stepwell.Invalid, match=r"has cleared the gradient.*after each pass"):
        counter.train(batches)
    assert sum(counter.counts()) == counter.sampler.samples_used == 16


def test_a_loop_may_clear_a_gradient_that_it_then_makes_again(wrap):
    counter = Counter(wrap)
    for batch in counter.sampler:
        if counter.sampler.pending_batches == 1:
            counter.backward(batch)
            counter.model.zero_grad()
        counter.backward(batch)
        if counter.sampler.pending_batches == 2:
            counter.optimizer.step()
            counter.model.zero_grad(set_to_none=False)
    assert counter.counts() == [1] * LENGTH


@pytest.mark.parametrize(("wrapper", "per_step"), [(iter, None), (buffering, 4)])
def test_sitting_out_cannot_take_the_place_of_a_passs_last_step(wrap, wrapper, per_step):
    counter = Counter(wrap, batches_per_step=per_step)
    accumulate_a_pass(counter, wrapper)
    with pytest.raises(stepwell.Invalid, match=r"would drop the gradient.*call optimizer\.step"):
        counter.optimizer.sit_out()
    counter.step()
    counter.optimizer.sit_out()
    assert (counter.counts(), counter.sampler.epoch) == ([1] * LENGTH, 1)


def test_a_close_adds_no_error_to_a_scripts_own_and_a_resume_gets_the_last_batches(wrap):
    counter = Counter(wrap)
    accumulate_a_pass(counter)
    with pytest.raises(KeyboardInterrupt), contextlib.closing(counter.optimizer):
        raise KeyboardInterrupt
    resumed = Counter(wrap, job_keywords={"resume": True})
    resumed.train(resumed.sampler)
    assert resumed.counts() == [1] * LENGTH


def test_a_run_may_end_while_a_wrapper_holds_its_passs_last_batch(wrap):
    counter = Counter(wrap, batches_per_step=4)
    accumulate_a_pass(counter, lambda batches: itertools.islice(buffering(batches), 5))
    counter.optimizer.close()
    assert sum(counter.counts()) == 16


@pytest.mark.parametrize("by_hand", [False, True])
def test_gradients_of_zeros_and_gradients_made_by_hand_may_be_accumulated(wrap, by_hand):
    counter = Counter(wrap)
    parameter = counter.model[0]
    parameter.grad = torch.zeros(LENGTH)
    for batch in counter.sampler:
        if by_hand:
            parameter.grad[batch] -= 1
        else:
            (0 * parameter[batch].sum()).backward()
    counter.step()
    assert (counter.counts(), counter.sampler.epochs_done) == ([by_hand] * LENGTH, 1)


def test_a_loop_may_collect_a_steps_batches_across_passes(wrap):
    counter = Counter(wrap, batch_size=12, batches_per_step="all")
    endless = (batch for _ in itertools.count() for batch in counter.sampler)
    for _ in range(2):
        for batch in list(itertools.islice(endless, 3)):
            counter.backward(batch)
        counter.step()
    assert (counter.counts(), counter.sampler.epoch) == ([3] * LENGTH, 3)


class Flawed:
    def __getitem__(self, index):
        if index == 5:
            raise ValueError("a flawed sample")
        return index


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_cannot_be_read_counts_as_skipped(wrap, workers):
    counter = Counter(wrap, shuffle=False, batches_per_step="all")
    batches = iter(loader_of(counter.sampler, workers, Flawed()))
    with pytest.raises(ValueError, match="a flawed sample"):
        counter.train(batches)
    counter.train(batches)
    assert (counter.counts(), counter.sampler.epoch) == ([1] * 4 + [0] * 4 + [1] * 15, 1)


def test_another_data_set_may_follow_between_epochs(wrap):
    counter = Counter(wrap)
    shorter = ElasticSampler(counter.optimizer, 5, 2)
    for sampler in (counter.sampler, shorter, counter.sampler):
        counter.train(sampler)
    assert (counter.counts(), shorter.epoch) == ([3] * 5 + [2] * (LENGTH - 5), 3)


@pytest.mark.parametrize("per_step", [None, 1])
@pytest.mark.parametrize("first_step_is_made", [True, False])
def test_a_second_step_on_one_batch_is_refused(wrap, first_step_is_made, per_step):
    counter = Counter(wrap, batches_per_step=per_step)
    batches = iter(counter.sampler)
    counter.train([next(batches)])
    batch = next(batches)
    counter.backward(batch)
    if first_step_is_made:
        counter.step()
    else:
        counter.optimizer.load_state_dict(counter.optimizer.state_dict())
        with pytest.raises(stepwell.Rejoined):
            counter.step()
    counter.backward(batch)
    with pytest.raises(stepwell.Invalid, match="step once on each batch"):
        counter.step()
    assert sum(counter.counts()) == len(batch) * (1 + first_step_is_made)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_step_on_other_data_after_a_break_is_told_to_sit_out_first(wrap, workers):
    counter = Counter(wrap)
    # Persistent workers keep the pass alive after the loop has left it.
    loader = loader_of(counter.sampler, workers, persistent_workers=bool(workers))
    counter.train(itertools.islice(loader, 1))
    with pytest.raises(stepwell.Invalid, match=r"on other data, call optimizer\.sit_out"):
        counter.train([[0]])
    counter.optimizer.zero_grad()
    counter.optimizer.sit_out()
    counter.train([[0]])
    assert sum(counter.counts()) == 5


def test_replaying_a_pass_with_cycle_is_refused_by_name(wrap):
    counter = Counter(wrap)
    with pytest.raises(stepwell.Invalid, match=r"in place of itertools\.cycle"):
        counter.train(itertools.islice(itertools.cycle(counter.sampler), 7))
    assert counter.counts() == [1] * LENGTH


def join_after_two_epochs(wrap):
    first = Counter(wrap, job_keywords={"min_trainers": 1})
    first.train(first.sampler)
    first.train(first.sampler)
    first.optimizer.close()
    return Counter(wrap, job_keywords={"min_trainers": 1})


def test_a_late_trainer_that_counts_its_own_epochs_makes_no_step(wrap):
    late = join_after_two_epochs(wrap)
    with pytest.raises(stepwell.Invalid, match=r"missed whole epochs.*loop on sampler\.epoch"):
        late.train(late.sampler)
    assert late.counts() == [2] * LENGTH


@pytest.mark.parametrize("reads_epoch", [False, True])
def test_a_late_trainer_that_asks_only_for_the_step_is_warned(wrap, caplog, reads_epoch):
    late = join_after_two_epochs(wrap)
    for _ in range(late.sampler.epoch if reads_epoch else late.optimizer.step_count // 6, 4):
        late.train(late.sampler)
    assert late.counts() == [4] * LENGTH
    assert caplog.text.count("counts its own passes") == (not reads_epoch)


# ---- Wrappers that look ahead


@pytest.mark.parametrize("wrapper", [prefetching, buffering, ramping_up, in_a_thread])
def test_with_batches_per_step_a_step_takes_only_what_it_trained_on(wrap, wrapper):
    counter = Counter(wrap, batches_per_step=1)
    while counter.sampler.epoch < 2:
        for batch in wrapper(counter.sampler):
            counter.train([batch])
            cursor = counter.optimizer.state_dict()["stepwell"]["cursor"]
            assert sum(counter.counts()) == cursor["first"] + counter.sampler.samples_used
    assert counter.counts() == [2] * LENGTH


@pytest.mark.parametrize("steps", [4, 5])
@pytest.mark.parametrize("wrapper", [prefetching, buffering])
def test_a_break_gives_back_the_last_batches_of_a_pass_that_a_wrapper_held(wrap, wrapper, steps):
    counter = Counter(wrap, batches_per_step=1)
    for batch in wrapper(counter.sampler):
        if counter.optimizer.step_count == steps:
            break
        counter.train([batch])
    counter.train(wrapper(counter.sampler))
    assert (counter.counts(), counter.sampler.epoch) == ([1] * LENGTH, 1)


@pytest.mark.parametrize("wrapper", [prefetching, buffering])
def test_a_wrapper_may_hold_batches_from_one_pass_to_the_next(wrap, wrapper):
    counter = Counter(wrap, batches_per_step=1)
    endless = (batch for _ in itertools.count() for batch in loader_of(counter.sampler))
    counter.train(itertools.islice(wrapper(endless), 18))
    assert (counter.counts(), counter.sampler.epoch) == ([3] * LENGTH, 3)


def test_under_a_wrapper_a_loop_that_never_steps_on_the_last_batches_is_refused(wrap):
    counter = Counter(wrap, batches_per_step=4)

    def make_passes():
        for _ in range(3):
            accumulate_a_pass(counter, prefetching)

    with pytest.raises(stepwell.Invalid, match="no more batches until"):
        make_passes()
    assert sum(counter.counts()) == counter.sampler.samples_used == 16


@pytest.mark.parametrize("wrapper", [prefetching, buffering, ramping_up, in_a_thread])
def test_without_it_no_step_counts_a_batch_that_a_wrapper_holds(wrap, wrapper):
    counter = Counter(wrap)
    with pytest.raises(stepwell.Invalid, match=AHEAD):
        counter.train(wrapper(loader_of(counter.sampler)))
    trained = 8 if wrapper is ramping_up else 0
    assert counter.sampler.samples_used == sum(counter.counts()) == trained


def test_a_wrapper_is_refused_even_if_its_first_pass_has_one_batch(wrap):
    counter = Counter(wrap, batch_size=LENGTH)
    endless = (batch for _ in itertools.count() for batch in counter.sampler)
    with pytest.raises(stepwell.Invalid, match=AHEAD):
        counter.train(itertools.islice(prefetching(endless), 2))
    assert counter.sampler.epochs_done == 0


def test_a_loop_that_fetches_its_next_batch_before_it_steps_is_refused(wrap):
    counter = Counter(wrap)
    batches = iter(counter.sampler)
    counter.backward(next(batches))
    next(batches)
    torch.nn.utils.clip_grad_norm_(counter.model.parameters(), 0.1)
    with pytest.raises(stepwell.Invalid, match=AHEAD):
        counter.step()
    assert counter.sampler.samples_used == 0


def test_a_wrapper_is_refused_even_if_its_first_step_meets_a_load(wrap):
    counter = Counter(wrap)
    counter.train([next(iter(counter.sampler))])
    batches = buffering(counter.sampler)
    counter.backward(next(batches))
    counter.optimizer.load_state_dict(counter.optimizer.state_dict())
    with pytest.raises(stepwell.Invalid, match=AHEAD):
        counter.step()


@pytest.mark.parametrize("per_step", [1, 2, 3])
def test_batches_that_a_wrapper_holds_through_a_load_reach_no_step(wrap, per_step):
    counter = Counter(wrap, batch_size=2, batches_per_step=per_step)
    counter.train([next(iter(counter.sampler))])
    saved = counter.model.state_dict()["0"].clone(), counter.optimizer.state_dict()
    refusals = 0
    while counter.sampler.epoch < 1:
        for index, batch in enumerate(buffering(counter.sampler), 1):
            counter.backward(batch)
            if index % per_step:
                continue
            try:
                counter.step()
            except stepwell.Rejoined:
                refusals += 1
            if saved:
                counter.model.load_state_dict({"0": saved[0]})
                saved = counter.optimizer.load_state_dict(saved[1])
        if counter.sampler.pending_batches:
            counter.step()
    assert (counter.counts(), refusals) == ([1] * LENGTH, 2 if per_step == 1 else 1)


# ---- State dicts


@pytest.mark.parametrize("kind", [torch.optim.SGD, OwnSGD])
def test_a_state_dict_carries_the_cursor_to_another_job(wrap, job, kind):
    first = Counter(wrap, kind=kind, seed=2**64 - 1)
    assert "stepwell" not in first.optimizer.state_dict()
    first.train(first.sampler)
    first.train(itertools.islice(first.sampler, 2))
    torch.save((first.model.state_dict(), first.optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    assert state["stepwell"]["cursor"] == {
        "length": LENGTH,
        "shuffle": True,
        "seed": 2**64 - 1,
        "data_epoch": 1,
        "first": LENGTH,
        "used": [LENGTH, LENGTH + 8],
    }
    second = Counter(wrap, 3, kind, {"job": f"{job}-second"}, seed=2**64 - 1)
    next(iter(second.sampler))
    second.model.load_state_dict(weights)
    second.optimizer.load_state_dict(state)
    assert (second.sampler.epoch, second.sampler.samples_used) == (1, 8)
    second.train(second.sampler)
    assert second.counts() == [2] * LENGTH


def test_a_load_with_no_cursor_keeps_the_jobs_and_the_batches(wrap):
    counter = Counter(wrap)
    without = counter.optimizer.state_dict()
    for batch in loader_of(counter.sampler, 1):
        counter.backward(batch)
        counter.optimizer.load_state_dict(without)
        counter.step()
    assert (counter.counts(), counter.sampler.epoch) == ([1] * LENGTH, 1)


def test_a_damaged_cursor_is_refused_and_changes_nothing(wrap):
    counter = Counter(wrap)
    counter.train(itertools.islice(counter.sampler, 2))
    state = counter.optimizer.state_dict()
    cursor = state["stepwell"]["cursor"]
    damages = [{"used": [0]}, {"used": [8, 2]}, {"used": 3}, {"first": -1}, {"length": 0}, {"x": 1}]
    for damaged in [None, *(cursor | damage for damage in damages)]:
        with pytest.raises(stepwell.Invalid, match=r"cursor|used positions"):
            counter.optimizer.load_state_dict({**state, "stepwell": {"cursor": damaged}})
    counter.train(counter.sampler)
    assert counter.counts() == [1] * LENGTH


# ---- Several ranks


def share_an_epoch(run, length, rank_1_sits_out=False):
    model, sat_out, sizes = zeros(length), [], []
    optimizer = run.shard(model, torch.optim.SGD(model, lr=1.0))
    sampler = ElasticSampler(optimizer, length, 3 + run.rank, each_step=lambda: sat_out.append(1))
    for batch in sampler:
        optimizer.zero_grad()
        (-model[0][batch].sum()).backward()
        if rank_1_sits_out and run.rank == 1 and optimizer.step_count == 1:
            break
        optimizer.clip_grad_norm_(1e-2, torch.inf, weight=1)
        optimizer.step()
        sizes.append(len(batch))
    if rank_1_sits_out:
        optimizer.sit_out()
    assert (model[0] * 100).round().tolist() == [1] * length
    return sizes, len(sat_out), sampler.epoch


def test_ranks_share_an_epoch_and_one_with_no_batch_sits_out(ranks):
    assert ranks.under_stepwell(share_an_epoch, 18) == [([3, 3, 2], 0, 1), ([4, 4, 2], 0, 1)]
    assert ranks.under_stepwell(share_an_epoch, 8) == [([3, 1], 0, 1), ([4], 1, 1)]


@pytest.mark.parametrize("length", [14, 20])
def test_a_rank_that_sits_out_leaves_its_batches_to_the_others(ranks, length):
    first, second = ranks.under_stepwell(share_an_epoch, length, True)
    assert (sum(first[0]), second) == (length - 4, ([4], 0, 1))


def step_a_second_job(run, job, within_pass):
    model, other_model = zeros(8), zeros(1)
    optimizer = run.shard(model, torch.optim.SGD(model, lr=1.0))
    other = run.shard(other_model, torch.optim.SGD(other_model, lr=1.0), job=job, timeout=5)
    # Rank 1 has no batch in the second step.
    for batch in ElasticSampler(optimizer, 8, 3 + run.rank):
        model[0][batch].sum().backward()
        optimizer.step()
        if within_pass:
            other.step()
    other.step()
    return other.step_count


def test_a_second_job_may_step_between_passes_and_not_within_one(ranks, job):
    assert ranks.under_stepwell(step_a_second_job, f"{job}-between", False) == [1, 1]
    ranks.assert_refused("within a pass over another", step_a_second_job, f"{job}-within", True)


def disagree_on_the_seed(run):
    model = zeros(LENGTH)
    optimizer = run.shard(model, torch.optim.SGD(model, lr=1.0))
    for _ in ElasticSampler(optimizer, LENGTH, 2, seed=run.rank):
        optimizer.step()


def test_ranks_must_agree_on_the_order(ranks):
    ranks.assert_refused("seed", disagree_on_the_seed)


# ---- Refusals


def test_bad_arguments_are_refused(wrap):
    optimizer = Counter(wrap).optimizer
    bad = [("length", 0), ("length", SAMPLES), ("length", 2**48 + 1), ("batch_size", 1.5)]
    bad += [("batch_size", 2**24 + 1), ("seed", -1), ("batches_per_step", 0), ("each_step", 1)]
    for keyword, value in bad:
        with pytest.raises(stepwell.Invalid, match=f"^{keyword} is .*; give"):
            ElasticSampler(optimizer, **{"length": 9, "batch_size": 2, keyword: value})
    with pytest.raises(stepwell.Invalid, match=r"^batches_per_step is 'any'; give.*or 'all'"):
        ElasticSampler(optimizer, 9, 2, batches_per_step="any")
    with pytest.raises(stepwell.Unsupported, match="is a SGD"):
        ElasticSampler(torch.optim.SGD(zeros(1)), 9, 2)


def test_loaders_that_hide_which_batch_is_delivered_are_refused(wrap):
    sampler = Counter(wrap).sampler
    with pytest.raises(stepwell.Unsupported, match="in_order=False"):
        next(iter(loader_of(sampler, 1, in_order=False)))
    with pytest.raises(stepwell.Unsupported, match="inside another sampler"):
        next(iter(loader_of(BatchSampler(sampler, 2, drop_last=True))))


def test_a_pass_cannot_go_on_after_another_has_begun(wrap):
    sampler = Counter(wrap).sampler
    first = iter(sampler)
    assert next(first) == next(iter(sampler))
    with pytest.raises(stepwell.Invalid, match="ended by a later pass"):
        next(first)


def test_a_pass_that_could_never_get_a_batch_is_refused(wrap):
    counter = Counter(wrap)
    for batch in counter.sampler:
        counter.backward(batch)
    with pytest.raises(stepwell.Invalid, match="no more batches until"):
        next(iter(ElasticSampler(counter.optimizer, LENGTH, 5)))
