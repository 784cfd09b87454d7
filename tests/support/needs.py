"""Marks for the tests that some machines cannot run."""

from importlib.util import find_spec

import pytest
import torch
from transformers import CONFIG_MAPPING

two_workers = pytest.mark.skipif(
    not find_spec("ray") or torch.cuda.device_count() == 1,
    reason="needs Ray, and a GPU for each of two workers or no GPU at all",
)


def architecture(model_type):
    """For one that is newer than the oldest transformers that we allow."""
    missing = model_type not in CONFIG_MAPPING
    return pytest.mark.skipif(missing, reason=f"this transformers has no {model_type}")
