"""Refuses the training arguments under which a job would not give the stock Trainer's result."""

from collections.abc import Mapping
from typing import Any

from stepwell._errors import Unsupported
from stepwell.accelerate._refusals import refuse, refuse_other_engines


def refuse_unsupported_arguments(args: Any, model: Any, keywords: Mapping[str, Any]) -> None:
    """Check a Trainer's TrainingArguments, its model if it has one yet, and Stepwell's keywords."""
    if args.deepspeed:
        refuse("DeepSpeed", "deepspeed from the training arguments")
    if args.fsdp:
        refuse("FSDP", "fsdp from the training arguments")
    refuse_other_engines({"parallelism_config": args.parallelism_config})
    if (getattr(model, "tp_size", None) or 1) > 1:
        refuse("tensor parallelism", "it from the arguments of from_pretrained")
    if getattr(model, "is_distributed_loading_by_transformers", False):
        refuse("a model that is sharded as it loads", "distributed_config from from_pretrained")
    if args.n_gpu > 1:
        raise Unsupported(
            f"Trainer would spread one process over {args.n_gpu} GPUs with DataParallel, and a "
            f"trainer has one device; start a rank for each, with `stepwell local --trainers "
            f"{args.n_gpu}` or torchrun, or choose one with CUDA_VISIBLE_DEVICES"
        )
    # These make their updates within the backward pass, from each rank's own gradient.
    optim = getattr(args.optim, "value", args.optim)
    if optim in ("lomo", "adalomo") or optim.endswith("_layerwise"):
        raise Unsupported(
            f"optim={optim!r} steps during the backward pass, before there is a mean gradient; "
            "choose an optimizer that steps afterwards"
        )
    if keywords.get("resume") and keywords.get("min_trainers") is None:
        raise Unsupported(
            "resume=True would bring back the job's weights, but not the schedule or the position "
            "in the data; call train(resume_from_checkpoint=...), or give min_trainers"
        )
