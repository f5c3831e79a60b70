"""StepwellAccelerator: an Accelerator with the shards in place of DDP's all-reduce."""

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import InitProcessGroupKwargs
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepwell._errors import Exists, Invalid, Unsupported
from stepwell._optimizer import ShardedOptimizer
from stepwell._sampler import ElasticSampler, is_at_last_batch
from stepwell.accelerate import _processes
from stepwell.accelerate._loader import ElasticLoader
from stepwell.accelerate._models import PreparedModels, find_loose
from stepwell.accelerate._optimizer import PreparedOptimizer
from stepwell.accelerate._refusals import refuse_communication_hook, refuse_other_engines
from stepwell.accelerate._schedule import follows_metric
from stepwell.accelerate._scheduler import ElasticScheduler
from stepwell.accelerate._uneven_inputs import UnevenInputs

_JOB_KEYWORDS = [
    name
    for name, parameter in inspect.signature(ShardedOptimizer).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]

_PREPARE_THE_OPTIMIZER = (
    "each rank would step on its own gradient, since only a prepared optimizer takes the mean; "
    "pass the optimizer to accelerator.prepare, and step the one that it returns"
)


def take_job_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove ShardedOptimizer's keywords from `keywords`, and return them."""
    return {name: keywords.pop(name) for name in _JOB_KEYWORDS if name in keywords}


class StepwellAccelerator(Accelerator):  # type: ignore[misc]
    """Trains as an Accelerator does under DDP, with the optimizers' state and steps on the shards.

    `prepare` wraps no model, and makes a job of each optimizer. accelerate's process group still
    serves `gather`, barriers and the first copy of the weights, but carries no gradient. Files from
    `save_state` are in accelerate's own format.

    It takes Accelerator's arguments and ShardedOptimizer's keywords. Those differ in three ways:

    Args:
        address: Default: STEPWELL_ADDRESS or, on one machine, shards that rank 0 starts: one on
            each rank's GPU, or one on the CPU.
        job: A second optimizer's job is this with "-1", and so on. Default: STEPWELL_JOB, or else a
            temporary job, which is deleted at the end.
        min_trainers: The ranks form no process group, and each takes its batches from a
            stepwell.ElasticSampler.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._job_keywords = take_job_keywords(keywords)
        self._is_elastic = self._job_keywords.get("min_trainers") is not None
        given = inspect.signature(Accelerator).bind(*arguments, **keywords).arguments
        refuse_other_engines(given)
        self._find_ranks(given)
        super().__init__(*arguments, **keywords)
        self._check_ranks()
        refuse_communication_hook(self.ddp_handler)
        shares_buffers = getattr(self.ddp_handler, "broadcast_buffers", None) is not False
        self._prepared_models = PreparedModels(
            self._job_keywords.pop("ignore", None), shares_buffers=shares_buffers
        )
        self._uneven_inputs: UnevenInputs | None = None
        # The script's optimizer in each elastic job that the script has ended, by the job's name.
        self._ended_jobs: dict[str | None, weakref.ref[Optimizer]] = {}
        self.may_replace_jobs = False
        """Whether a named job that has no trainers gives way, as it must for a checkpoint."""
        if self._has_peers:
            check = functools.partial(_check_step, weakref.ref(self))
            weakref.finalize(self, register_optimizer_step_pre_hook(check).remove)

    # ---- Ranks

    def _find_ranks(self, given: dict[str, Any]) -> None:
        """Have accelerate's state hold the processes that are to train together."""
        if self._is_elastic:
            _processes.stay_out_of_groups(cpu=given.get("cpu", False))
        elif self._job_keywords.get("world_size") == 1:
            _processes.train_alone(cpu=given.get("cpu", False))
        else:
            handlers = given.get("kwargs_handlers") or ()
            found = (each for each in handlers if isinstance(each, InitProcessGroupKwargs))
            _processes.include_cpu_ranks(**next(found, InitProcessGroupKwargs()).to_kwargs())

    def _check_ranks(self) -> None:
        if self._is_elastic:
            return
        given = self._job_keywords.get("rank"), self._job_keywords.get("world_size")
        if given == (None, None):
            _processes.check_no_rank_is_alone(self.num_processes)
        elif given != (self.process_index, self.num_processes):
            raise Invalid(
                f"rank is {given[0]} and world_size is {given[1]}, but accelerate shares out the "
                f"data as process {self.process_index} of {self.num_processes}; leave both out"
            )

    @property
    def _has_peers(self) -> bool:
        if self._is_elastic:
            return (self._job_keywords.get("world_size") or _processes.count_launched_ranks()) > 1
        return bool(self.num_processes > 1)

    # ---- Preparing

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Prepare as Accelerator does, and start from rank 0's tensors, but add no wrapper."""
        # The evaluation mode leaves out only the wrapper: it keeps autocast and torch.compile.
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        if evaluation_mode or model in self._prepared_models:
            return model
        self._prepared_models.add(model)
        if self.num_processes > 1 and any(each.requires_grad for each in model.parameters()):
            self._prepared_models.broadcast(model)
        self._open_ready_jobs()
        return model

    def prepare_optimizer(
        self, optimizer: Optimizer, device_placement: bool | None = None
    ) -> PreparedOptimizer:
        """Make a job of `optimizer`, as soon as every model that it trains is prepared too."""
        if not isinstance(optimizer, PreparedOptimizer):
            optimizer = self._wrap_optimizer(optimizer)
        optimizer.before_step = self._before_step
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        self._open_ready_jobs()
        return optimizer

    def _wrap_optimizer(self, optimizer: Optimizer) -> PreparedOptimizer:
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        if isinstance(optimizer, ShardedOptimizer):
            raise Invalid(
                "the optimizer is a ShardedOptimizer already, and prepare makes one itself; pass "
                "the plain optimizer, and give the keywords to StepwellAccelerator or the Trainer"
            )
        known = (each for each in self._optimizers if each.original is optimizer)
        return next(known, None) or PreparedOptimizer(optimizer, self.scaler, self._before_step)

    def prepare_data_loader(
        self,
        data_loader: Any,
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Any = None,
    ) -> Any:
        """Prepare as Accelerator does, unless an ElasticSampler already divides the data."""
        if not isinstance(getattr(data_loader, "batch_sampler", None), ElasticSampler):
            return super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        is_placed = self.device_placement if device_placement is None else device_placement
        device = self.device if is_placed else None
        return ElasticLoader(data_loader, device, non_blocking=self.non_blocking)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Prepare as Accelerator does. With `min_trainers`, the schedule follows the job."""
        # accelerate looks for the scheduler's optimizer where the ShardedOptimizer now is.
        bound = getattr(scheduler, "optimizer", None)
        optimizer = next(
            (each for each in self._optimizers if bound in (each, each.original, each.optimizer)),
            None,
        )
        counts_steps = self.step_scheduler_with_optimizer and not follows_metric(scheduler)
        if self._is_elastic and counts_steps and optimizer is not None:
            return self._prepare_elastic_scheduler(scheduler, optimizer)
        prepared = super().prepare_scheduler(scheduler)
        if optimizer is not None:
            prepared.optimizers = [optimizer]
        return prepared

    def _prepare_elastic_scheduler(
        self, scheduler: Any, optimizer: PreparedOptimizer
    ) -> ElasticScheduler:
        is_late = optimizer.own_steps or getattr(scheduler, "last_epoch", 0) > 0
        if is_late or self._find_elastic_scheduler(optimizer):
            raise Unsupported(
                "with min_trainers, an optimizer has one prepared scheduler, which counts from the "
                "job's first step; join the schedules with torch's SequentialLR or "
                "ChainedScheduler, and prepare that before any step or load"
            )
        self._schedulers.append(prepared := ElasticScheduler(scheduler, optimizer))
        return prepared

    def _find_elastic_scheduler(self, optimizer: PreparedOptimizer) -> ElasticScheduler | None:
        elastic = (each for each in self._schedulers if isinstance(each, ElasticScheduler))
        return next((each for each in elastic if optimizer in each.optimizers), None)

    # ---- Jobs

    def _open_ready_jobs(self) -> None:
        for optimizer in self._optimizers:
            if optimizer.job is None and not find_loose(optimizer, self._find_models(optimizer)):
                self._open_job(optimizer)

    def _find_models(self, optimizer: PreparedOptimizer) -> list[nn.Module]:
        # An optimizer may be prepared again after free_memory, which forgets the models.
        return self._prepared_models.find_holders(optimizer) or optimizer.models

    def _open_job(self, optimizer: PreparedOptimizer) -> None:
        models = self._find_models(optimizer)
        loose = find_loose(optimizer, models)
        if loose and self._has_peers:
            raise Invalid(
                f"the optimizer has a parameter of shape {list(loose[0].shape)} that is in no "
                "prepared model, so DDP would let it drift apart among the ranks; put it in a "
                "module, and pass that to accelerator.prepare"
            )
        model, ignore = self._prepared_models.combine(models, loose)
        keywords = {
            **self._job_keywords,
            "job": self._name_job(optimizer),
            "ignore": ignore,
        }
        optimizer.open(model, keywords, may_replace=self.may_replace_jobs)
        earlier = self._ended_jobs.get(keywords["job"])
        is_anothers = earlier is not None and earlier() is not optimizer.original
        if is_anothers and optimizer.optimizer.step_count and not keywords.get("resume"):
            optimizer.close()
            raise Exists(
                "the job is that of another optimizer, from before free_memory, so this one would "
                "take its weights and its place in the data; make a StepwellAccelerator for each "
                "run, with a name of its own as job=, or pass resume=True to go on with the job"
            )
        optimizer.models = models

    def _name_job(self, optimizer: PreparedOptimizer) -> str | None:
        first = self._job_keywords.get("job") or os.environ.get("STEPWELL_JOB") or None
        index = self._optimizers.index(optimizer)
        # An elastic job takes the library's default name, which then refuses to resume by itself.
        if index and (first or self._is_elastic or self._job_keywords.get("resume")):
            return f"{first or 'default'}-{index}"
        return first

    def _ensure_job(self, optimizer: PreparedOptimizer) -> None:
        if optimizer.job is not None:
            return
        # A clip that has just been made would have been of this rank's own gradient.
        if optimizer.models and self._has_peers:
            raise Invalid(
                "this optimizer's job ended with free_memory, end_training or Trainer.train; to "
                "train on, pass the optimizer to accelerator.prepare again on every rank"
            )
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        self._open_job(optimizer)

    def close_jobs(self) -> None:
        """Leave every job, and stop any shards that were started. `prepare` makes new jobs."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.callback(optimizer.close)

    def _end_jobs(self) -> None:
        for optimizer in self._optimizers:
            if self._is_elastic and optimizer.job is not None:
                self._ended_jobs[self._name_job(optimizer)] = weakref.ref(optimizer.original)
        self.close_jobs()

    def free_memory(self, *objects: Any) -> Any:
        self._end_jobs()
        self._prepared_models.clear()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        self._end_jobs()
        super().end_training()

    # ---- Steps

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Accumulate as Accelerator does, and step on the last batch of an ElasticSampler too."""
        jobs = (each.job.optimizer for each in self._optimizers if each.job is not None)
        ends_with_pass = (
            self.gradient_accumulation_steps > 1 and self.gradient_state.sync_with_dataloader
        )
        if ends_with_pass and any(map(is_at_last_batch, jobs)):
            # accelerate adds one to this count, and steps if the accumulation steps divide it.
            self.step = -1
        with super().accumulate(*models):
            yield

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Mark passes of `model` that only accumulate."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimizers:
                if optimizer.job is not None and model in optimizer.models:
                    stack.enter_context(optimizer.job.optimizer.no_sync())
            yield

    @contextlib.contextmanager
    def join_uneven_inputs(
        self, joinables: Any, even_batches: bool | None = None
    ) -> Iterator[None]:
        """Have a rank that leaves this context early follow the other ranks' steps."""
        with contextlib.ExitStack() as stack:
            for loader in self._dataloaders if even_batches is not None else ():
                if isinstance(sampler := loader.batch_sampler, BatchSamplerShard):
                    stack.callback(setattr, sampler, "even_batches", sampler.even_batches)
                    sampler.even_batches = even_batches
            is_even = self.even_batches if even_batches is None else even_batches
            if self.num_processes > 1 and not is_even:
                stack.enter_context(self._join(joinables))
            yield

    def _join(self, joinables: Any) -> contextlib.AbstractContextManager[None]:
        optimizers = [
            optimizer
            for optimizer in self._optimizers
            if optimizer in joinables or any(model in joinables for model in optimizer.models)
        ]
        if len(optimizers) != 1:
            raise Unsupported(
                f"join_uneven_inputs was given the models of {len(optimizers)} prepared "
                "optimizers, and a rank can follow the steps of exactly one; train them with one "
                "optimizer, or leave even_batches on"
            )
        self._ensure_job(optimizer := optimizers[0])
        self._uneven_inputs = self._uneven_inputs or UnevenInputs()
        schedulers = [each for each in self._schedulers if optimizer in each.optimizers]
        return self._uneven_inputs.joining(optimizer.optimizer, schedulers)

    def backward(self, loss: Tensor, **keywords: Any) -> None:
        if self._uneven_inputs and self._uneven_inputs.is_active:
            loss = loss * self._uneven_inputs.find_working_share()
        super().backward(loss, **keywords)
        if not self._optimizers and self._has_peers and self._prepared_models.has_gradients():
            raise Invalid(f"no optimizer has been prepared, so {_PREPARE_THE_OPTIMIZER}")

    def unscale_gradients(self, optimizer: Any = None) -> None:
        # A scaler knows an optimizer by its identity, which changes when the job is made.
        for each in self._optimizers if self.scaler else ():
            self._ensure_job(each)
        super().unscale_gradients(optimizer)

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Clip the mean of all ranks' gradients, and return its norm."""
        self.unscale_gradients()
        # accelerate's own clip leaves out a parameter that has a gradient only on other ranks.
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def _before_step(self, optimizer: PreparedOptimizer) -> None:
        self._ensure_job(optimizer)
        self._prepared_models.check_patterns()
        if not self._is_elastic:
            return
        if scheduler := self._find_elastic_scheduler(optimizer):
            scheduler.before_step()
        # A loader counts as active even after a break, as out of an evaluation.
        has_sampler = optimizer.optimizer._member.batches.were_drawn
        if self._has_peers and self.gradient_state.in_dataloader and not has_sampler:
            raise Invalid(
                "with min_trainers, accelerate cannot divide a DataLoader among the ranks, so each "
                "would train on all of it; give it a stepwell.ElasticSampler as batch_sampler"
            )

    def _check_is_in_job(self, optimizer: Optimizer) -> None:
        """Refuse a step of a prepared model by an optimizer that was not prepared."""
        if isinstance(optimizer, ShardedOptimizer | PreparedOptimizer):
            return
        # A job checks by itself that the ranks stay alike in every tensor of its models.
        in_jobs = [model for each in self._optimizers if each.job for model in each.models]
        outside = [
            each for each in self._prepared_models.find_holders(optimizer) if each not in in_jobs
        ]
        if outside and find_loose(optimizer, in_jobs):
            name = type(optimizer).__name__
            raise Invalid(f"this {name} trains a prepared model, but {_PREPARE_THE_OPTIMIZER}")

    # ---- Checkpoints

    def save_state(self, *arguments: Any, **keywords: Any) -> Any:
        """Save as Accelerator does. Only a rank that writes the optimizers' state fetches it."""
        on_each_node = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if on_each_node else self.is_main_process
        with contextlib.ExitStack() as stack:
            for optimizer in () if writes else self._optimizers:
                stack.enter_context(optimizer.withholding_state())
            return super().save_state(*arguments, **keywords)

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **keywords: Any
    ) -> None:
        """Load as Accelerator does. Only rank 0 reads the optimizers' state, to host memory."""
        keywords.setdefault("map_location", "cpu")
        # A file that is mapped is read only as far as its tensors are used.
        if self._optimizers and all(each.ignores_loaded_state for each in self._optimizers):
            load_kwargs = {"mmap": True, **(load_kwargs or {})}
        super().load_state(input_dir, load_kwargs, **keywords)


def _check_step(owner: "weakref.ref[StepwellAccelerator]", optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and (accelerator := owner()) is not None:
        accelerator._check_is_in_job(optimizer)
