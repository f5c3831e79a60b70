"""Train an Accelerate loop on Stepwell: make a `StepwellAccelerator` in place of `Accelerator`."""

from stepwell._releases import require_release

require_release("accelerate", major=1, oldest_minor=10, extra="accelerate")

from stepwell.accelerate._accelerator import StepwellAccelerator  # noqa: E402

__all__ = ["StepwellAccelerator"]
