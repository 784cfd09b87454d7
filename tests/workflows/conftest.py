import shutil
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure

import feelscope
from support.calibrating import small_calibration
from support.projecting import random_chats, write_directions, write_lines


@pytest.fixture
def small_blocks(monkeypatch):
    """Two two-turn conversations to a block."""
    monkeypatch.setattr("feelscope.reading.source.BLOCK_ROWS", 4)


@pytest.fixture
def passes(monkeypatch):
    """The ids of the conversations that have gone through a model in this process."""
    from feelscope.reading.projector import Projector

    seen, launch = [], Projector.launch

    def counted(self, prepared, *rest):
        seen.extend(conversation.id for conversation in prepared.task.block.conversations)
        return launch(self, prepared, *rest)

    monkeypatch.setattr(Projector, "launch", counted)
    return seen


@pytest.fixture(scope="session")
def calibrated(tiny, tmp_path_factory, real_savefig):
    """A finished calibration's folder, its result and its estimate. Leave it as you found it."""
    folder = tmp_path_factory.mktemp("calibrated")
    with pytest.MonkeyPatch.context() as patch:
        options = small_calibration(folder, patch)
        patch.setattr(Figure, "savefig", real_savefig)
        plan = feelscope.estimate_calibration(tiny(), folder / "out", **options)
        assert not (folder / "out").exists()
        return folder / "out", feelscope.calibrate(tiny(), folder / "out", **options), plan


@pytest.fixture
def restoring(tmp_path):
    """A copy would not do, since runs name their models by path."""
    kept = []
    yield lambda out: kept.append(out) or shutil.copytree(out, tmp_path / "whole")
    for out in kept:
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "whole", out)


@pytest.fixture
def job(tiny, tmp_path, small_blocks):
    """Eight conversations in four blocks. `job.project(...)` changes any argument."""
    job = SimpleNamespace(records=random_chats(8), model=tiny("gemma3"), out=tmp_path / "out")
    job.source = write_lines(tmp_path / "chats.jsonl", job.records)
    job.directions = write_directions(tmp_path / "set.safetensors")

    def project(**changes):
        usual = {"sources": job.source, "directions": job.directions, "dtype": "float32"}
        return feelscope.project(**(usual | {"model": job.model, "out": job.out} | changes))

    job.project = project
    return job
