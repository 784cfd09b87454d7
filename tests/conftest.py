import functools
import os
from importlib.util import find_spec

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined

if find_spec("hypothesis"):  # the GPU tests do without it
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=50
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if GPU else "cpu")


# Triton's interpreter is wrong in bfloat16, so only a GPU runs the kernels in it.
@pytest.fixture(params=["float32", "bfloat16"] if GPU else ["float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("gemma3")` is the folder of a tiny random checkpoint. Do not change its files."""
    from support.tiny import make_checkpoint

    @functools.cache
    def folder(family="llama"):
        return make_checkpoint(tmp_path_factory.mktemp("models") / f"tiny-{family}", family)

    return folder
