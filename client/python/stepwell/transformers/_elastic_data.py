"""Gives an elastic Trainer its samples, from an ElasticSampler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length, seed_worker
from transformers.utils import is_datasets_available

from stepwell._errors import Invalid, Unsupported
from stepwell._optimizer import ShardedOptimizer
from stepwell._sampler import ElasticSampler


def refuse_other_samplers(trainer: Any) -> None:
    """Refuse a Trainer whose samples cannot be handed out by their indices, in the job's order."""
    dataset, args = trainer.train_dataset, trainer.args
    if dataset is None:
        raise Invalid("the Trainer has no train_dataset; give it one")
    if isinstance(dataset, IterableDataset) or not has_length(dataset):
        raise Unsupported(
            f"the train_dataset is a {type(dataset).__name__}, which has no length or no indices, "
            "and an elastic run needs both to hand out a lost trainer's samples again; load the "
            "data set without streaming, or leave out min_trainers"
        )
    if len(dataset) == 0:
        raise Invalid("the train_dataset is empty; give one that has samples")
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise Unsupported(
            f"train_sampling_strategy is {args.train_sampling_strategy!r}, but in an elastic run "
            "the job makes the batches; choose 'random' or 'sequential', or leave out min_trainers"
        )
    if not args.dataloader_in_order:
        raise Unsupported(
            "with dataloader_in_order=False an elastic run cannot tell which samples a step has; "
            "leave it out"
        )
    for name in ("get_train_dataloader", "_get_train_sampler"):
        if getattr(getattr(trainer, name), "__func__", None) is not getattr(Trainer, name):
            raise Unsupported(
                f"{type(trainer).__name__} has its own {name}, but in an elastic run the job makes "
                "the batches; put the choice of samples in the data set, or leave out min_trainers"
            )


class TrainingData:
    """The data set and the collator, which are made ready before the trainer joins its job."""

    def __init__(self, trainer: Any) -> None:
        self._args = trainer.args
        self.dataset, self._collator = trainer.train_dataset, trainer.data_collator
        if _is_arrow_dataset(self.dataset):
            self.dataset = trainer._remove_unused_columns(self.dataset, description="Training")
        else:
            self._collator = trainer._get_collator_with_removed_columns(self._collator, "Training")

    def make_sampler(
        self, job: ShardedOptimizer, batch_size: int, after_round: Callable[[], None]
    ) -> ElasticSampler:
        """`after_round` is called after each round that the trainer sits out with no batch."""
        args = self._args
        sampler = _NotifyingSampler(
            job,
            len(self.dataset),
            batch_size,
            shuffle=args.train_sampling_strategy == "random",
            seed=args.seed if args.data_seed is None else args.data_seed,
        )
        sampler.after_round = after_round
        return sampler

    def make_loader(self, sampler: ElasticSampler, rank: int) -> DataLoader[Any]:
        """Return a loader whose every item is this trainer's part of one step. See `_split`."""
        args = self._args
        workers = args.dataloader_num_workers
        return DataLoader(
            self.dataset,
            batch_sampler=sampler,
            collate_fn=functools.partial(_split, self._collator, args.train_batch_size),
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            prefetch_factor=args.dataloader_prefetch_factor,
            worker_init_fn=functools.partial(seed_worker, num_workers=workers, rank=rank),
        )


class _NotifyingSampler(ElasticSampler):
    after_round: Callable[[], None]

    def _sit_out_round(self) -> None:
        super()._sit_out_round()
        self.after_round()


def _split(
    collator: Callable[[Any], Any], size: int, samples: Sequence[Any]
) -> tuple[list[Any], list[int]]:
    """Return the batches whose gradients a step accumulates, and the number of samples in each."""
    parts = [samples[first : first + size] for first in range(0, len(samples), size)]
    return [collator(part) for part in parts], [len(part) for part in parts]


def _is_arrow_dataset(dataset: object) -> bool:
    if not is_datasets_available():
        return False
    import datasets

    return isinstance(dataset, datasets.Dataset)
