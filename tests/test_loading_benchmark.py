import json

import pytest
from click.testing import CliRunner

from bench import loading


def test_both_sides_load_a_cut_shape_in_turns(tmp_path, monkeypatch):
    order, timed = [], loading.timed

    def watched(call, device):
        order.append(call.func)
        return timed(call, device)

    monkeypatch.setattr(loading, "timed", watched)
    monkeypatch.setattr(loading, "SHARD_LAYERS", 1)
    monkeypatch.setattr(loading, "free_memory", lambda: None)
    monkeypatch.setitem(loading.SHAPES["tiny-gemma-3"], "layer_types", None)
    given = "--shape tiny-gemma-3 --layers 3 --rounds 2 --dtype float32 --out"
    CliRunner().invoke(loading.main, [*given.split(), tmp_path], catch_exceptions=False)
    assert order == [loading.ours, loading.theirs, loading.theirs, loading.ours]
    saved = json.loads((tmp_path / "loading-tiny-gemma-3.json").read_text())
    _, theirs = saved["rows"]
    assert (theirs["method"], theirs["rounds"]) == ("transformers", 2)
    assert saved["check"][0]["differs by"] < 1e-4


def test_wrong_numbers_are_not_timed(tmp_path, monkeypatch):
    ours = loading.ours
    monkeypatch.setattr(loading, "ours", lambda timed_model: ours(timed_model).flip(0))
    given = "--shape tiny-gemma-3 --dtype float32 --out"
    result = CliRunner().invoke(loading.main, [*given.split(), tmp_path])
    assert result.exit_code and "differ by" in result.output
    assert not json.loads((tmp_path / "loading-tiny-gemma-3.json").read_text())["rows"]


@pytest.mark.parametrize("given", ["", "--model a --shape tiny-gemma-3", "--model a --layers 2"])
def test_it_needs_one_source_of_weights(given):
    assert "either --model" in CliRunner().invoke(loading.main, given.split()).output
