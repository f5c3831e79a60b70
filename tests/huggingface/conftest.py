"""The Hugging Face suite uses the PyTorch suite's clusters and job names."""

from pytorch.conftest import _built_library, job, shared

__all__ = ["_built_library", "job", "shared"]
