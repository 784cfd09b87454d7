"""What all tests share.

Tests compare with something independent: transformers, float64 maths, a published figure or a
planted effect. No test is timed, because speed belongs in `bench/`. Figures are saved blank unless
a test asks for `real_figures`, and `few_figures` and `short_concept` make a study quicker still.
Start Ray only through `engine/cluster.py`, which keeps it on loopback.
"""

import functools
import gc
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

# A shell starts background jobs deaf to Ctrl-C, and the tests that send one would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined

# Ray gives its workers a low priority, so beside other work they would take minutes to start.
os.environ.setdefault("RAY_worker_niceness", "0")

if find_spec("hypothesis"):  # the GPU tests do without it
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=50
    )
    settings.load_profile("seeded")


def pytest_runtest_setup():
    """Closing a model collects garbage, which would walk all that was ever imported."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked


@pytest.fixture(scope="session", autouse=True)
def real_savefig():
    """Laying figures out takes most of a small report's time, so they are saved blank."""

    def blank(_, target, **options):
        svg = b'<svg xmlns="http://www.w3.org/2000/svg"/>'
        target.write(svg) if hasattr(target, "write") else Path(target).write_bytes(svg)

    real = Figure.savefig
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", blank)
        yield real


@pytest.fixture(scope="session", autouse=True)
def nothing_remembered(tmp_path_factory):
    """The tests' many models stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("feelscope.models.remembered.FOLDER", tmp_path_factory.mktemp("remembered"))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a loss of power shows whether a file was synced, and the tests write many thousands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture
def few_figures(monkeypatch):
    from support.shortcuts import draw_little

    draw_little(monkeypatch)


@pytest.fixture
def short_concept(monkeypatch, tmp_path_factory):
    from support.shortcuts import shorten_distress

    shorten_distress(tmp_path_factory.mktemp("concept"), monkeypatch)


@pytest.fixture
def real_figures(real_savefig, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", real_savefig)
    monkeypatch.setattr("feelscope.reporting.figures.style.DPI", 40)


@pytest.fixture(scope="session")
def smollm2():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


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
