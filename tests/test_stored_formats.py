"""What users stored with an earlier release still opens, whole, and can be carried on."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import feelscope
from feelscope.engine.directions import Directions

MODEL, SET = "fixtures/tiny-llama", "feelings.safetensors"
STORED = Path("run/projections/tiny-llama/feelings.h5")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "fixtures/format-1", tmp_path / "old")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def raw(path, name="projections"):
    with h5py.File(path) as file:
        return file[name][:]


def test_the_directions_open_whole():
    found, wanted = Directions.load(Path(SET)), load_file(SET)
    assert list(found.names) == ["calm", "desperate", "sad"] and found.primary_layer == 2
    assert len(wanted) >= 6
    for name, array in wanted.items():
        np.testing.assert_array_equal(getattr(found, name), array)


def test_the_projections_open_whole_and_export():
    with feelscope.open("run") as data:
        assert data.projections.shape == (12, 3, 4, 3)
        assert set(data.branch.values) == {"", "rejection/1", "neutral/1"}
        for name in "projections", "norms", "null":
            np.testing.assert_array_equal(data[name], raw(STORED, name))
    assert len(pd.read_csv(feelscope.export("run", "table.csv"))) == 12 * 3 * 4 * 3


def test_the_run_is_complete_and_gives_a_report():
    assert len(feelscope.judge("run", judge="offline").rated) == 6
    assert [stage.next_command for stage in feelscope.status("run")] == [None] * 3
    assert "desperate × 2" in feelscope.report(["run"], "report").page.read_text()


def test_a_fresh_pass_gives_the_stored_numbers():
    (fresh,) = feelscope.project("run", SET, out="fresh", dtype="float32")
    np.testing.assert_allclose(raw(fresh), raw(STORED), atol=1e-2)


def test_the_kept_states_take_new_directions_without_the_model():
    shutil.rmtree("hub")
    old = load_file(SET)
    new = {"directions": -2 * old["directions"], "center": old["center"]}
    save_file(new, "new.safetensors", {"names": json.dumps(list("abc"))})
    (path,) = feelscope.project("run", "new.safetensors")
    np.testing.assert_allclose(raw(path), -2 * raw(STORED), atol=1e-2)


def test_the_run_can_grow():
    lines, before = Path("run/conversations.jsonl").read_bytes(), raw(STORED)
    options = {"max_new_tokens": 6, "dtype": "float32", "steer": [f"{SET}:desperate:1:2"]}
    feelscope.rollout(model=MODEL, protocol="push.toml", rollouts=4, out="run", **options)
    assert Path("run/conversations.jsonl").read_bytes().startswith(lines)
    feelscope.project("run", SET, keep_states=True, tokens="2")
    assert len(raw(STORED)) == 16
    np.testing.assert_allclose(raw(STORED)[:12], before, atol=1e-2)


@pytest.mark.parametrize("name", ["run.json", "ratings/offline/judge.json"])
def test_a_newer_run_says_to_upgrade(name):
    path = Path("run", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(feelscope.UserError, match=r"format 99.*Upgrade feelscope"):
        feelscope.report(["run"], "report")


def test_newer_projections_say_to_upgrade():
    with h5py.File(STORED, "r+") as file:
        file.attrs["format"] = 99
    for use in feelscope.open, lambda run: feelscope.project(run, SET):
        with pytest.raises(feelscope.UserError, match=r"format 99.*Upgrade feelscope"):
            use("run")
