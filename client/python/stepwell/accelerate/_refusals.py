"""Refuses the settings of accelerate under which a job would not give DDP's result."""

import os
from collections.abc import Mapping
from typing import Any, NoReturn

from accelerate.utils import DDPCommunicationHookType

from stepwell._errors import Unsupported

# Each of these splits the model or its optimizer among the ranks. `accelerate launch` selects one
# by the variable, and a script by any of the arguments.
_OTHER_ENGINES = {
    "DeepSpeed": ("ACCELERATE_USE_DEEPSPEED", ("deepspeed_plugin", "deepspeed_plugins")),
    "FSDP": ("ACCELERATE_USE_FSDP", ("fsdp_plugin",)),
    "Megatron-LM": ("ACCELERATE_USE_MEGATRON_LM", ("megatron_lm_plugin",)),
    "tensor parallelism": ("", ("torch_tp_plugin",)),
}
_PARALLEL_SIZES = {
    "tp_size": "tensor parallelism",
    "cp_size": "context parallelism",
    "sp_size": "sequence parallelism",
    "dp_shard_size": "FSDP",
}


def refuse(engine: str, setting: str) -> NoReturn:
    raise Unsupported(
        f"{engine} cannot run beside Stepwell, where every rank holds the whole model and the "
        f"shards hold the optimizer's state; remove {setting}, or use the stock class"
    )


def refuse_other_engines(arguments: Mapping[str, Any]) -> None:
    """Check an Accelerator's arguments, and the variables that stand in for them."""
    for engine, (variable, names) in _OTHER_ENGINES.items():
        if _is_on(variable):
            refuse(engine, f"it from accelerate's configuration, which has set {variable}")
        for name in names:
            if arguments.get(name) is not None:
                refuse(engine, name)
    config = arguments.get("parallelism_config")
    for name, engine in _PARALLEL_SIZES.items():
        if (getattr(config, name, None) or 1) > 1:
            refuse(engine, f"{name} from parallelism_config")
        variable = f"PARALLELISM_CONFIG_{name.upper()}"
        if _is_on("ACCELERATE_USE_PARALLELISM_CONFIG") and os.environ.get(variable, "1") != "1":
            refuse(engine, f"it from accelerate's configuration, which has set {variable}")


def refuse_communication_hook(ddp_handler: Any) -> None:
    if ddp_handler is not None and ddp_handler.comm_hook != DDPCommunicationHookType.NO:
        raise Unsupported(
            "a comm_hook changes DDP's all-reduce, and Stepwell has none; remove it, and to halve "
            "the gradients' bytes give gradient_dtype=torch.bfloat16"
        )


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"
