"""Train a LightningModule on Stepwell: `lightning.Trainer(strategy=StepwellStrategy())`.

Importing this registers the name "stepwell", for a strategy with the default settings.
"""

import importlib.util

if importlib.util.find_spec("lightning") is None:
    raise ModuleNotFoundError(
        "stepwell.lightning needs the package 'lightning'; run `pip install lightning`",
        name="lightning",
    )

from stepwell.lightning._strategy import StepwellStrategy

__all__ = ["StepwellStrategy"]
