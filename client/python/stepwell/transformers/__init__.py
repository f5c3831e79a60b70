"""Train on Stepwell with transformers: make a `StepwellTrainer` in place of `Trainer`."""

from stepwell._releases import require_release

require_release("transformers", major=5, oldest_minor=27, extra="transformers")
require_release("accelerate", major=1, oldest_minor=10, extra="transformers")

from stepwell.transformers._trainer import StepwellTrainer, StepwellTrainerMixin  # noqa: E402

__all__ = ["StepwellTrainer", "StepwellTrainerMixin"]
