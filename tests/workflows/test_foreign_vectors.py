"""Other tools' vectors, in and out. In each case, block i's vector is filled with i + 1."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers as tf

import feelscope
from feelscope.engine.directions import Directions
from support.corpus import neutral_texts
from support.figures import visible_words
from support.projecting import random_chats, write_directions, write_lines
from support.reference import reference_model, reference_states
from support.tiny import HIDDEN, LAYERS

CASES = Path(__file__).parents[1] / "cases"


@pytest.mark.parametrize(
    ("name", "counting", "blocks"),
    [
        ("control.gguf", None, [1, 2, 3]),
        ("foreign.safetensors", "blocks", [1, 2]),
        ("per_layer", "blocks", [1, 2]),
        ("block_inputs.pt", "block-inputs", [0, 1, 2]),
    ],
)
def test_each_vector_lands_on_its_block(tiny, tmp_path, name, counting, blocks):
    found = feelscope.import_directions(
        CASES / name, model=tiny(), counting=counting, out=tmp_path / "s"
    )
    assert (found.names, found.layers) == ([Path(name).stem], blocks)
    assert (found.directions[:, 0] == np.array(blocks)[:, None] + 1).all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("control.gguf", {"counting": "from-one"}, "always counts blocks"),
        ("block_inputs.pt", {}, "--counting must say how"),
        ("block_inputs.pt", {"counting": "blocks", "layers": "3-0"}, "as in 7,14-20"),
        ("control.gguf", {"neutral": "a.txt"}, "goes with --calibrate"),
    ],
)
def test_a_mistaken_option_is_refused(tiny, tmp_path, name, options, message):
    with pytest.raises(feelscope.UserError, match=message):
        feelscope.import_directions(CASES / name, model=tiny(), out=tmp_path / "s", **options)


@pytest.mark.parametrize(
    ("stem", "key"),
    [("calm_{}", "vector"), ("layer_{}", "layer_{}"), ("vec_layer_{}_tiny-llama", "vector")],
)
def test_a_folders_names_give_the_layers_and_choose_the_model(tiny, tmp_path, stem, key):
    (folder := tmp_path / "calm").mkdir()
    for n in (1, 2):
        np.savez(folder / stem.format(n), **{key.format(n): np.full(HIDDEN, n + 1.0)})
        if "tiny" in stem:
            np.save(folder / f"vec_layer_{n}_another", np.zeros(HIDDEN))
    found = feelscope.import_directions(folder, model=tiny(), counting="blocks", out=tmp_path / "s")
    assert (found.names, found.directions[:, 0, 0].tolist()) == (["calm"], [2, 3])


def test_layers_take_ranges_and_keep_their_order(tiny, tmp_path):
    options = {"model": tiny(), "counting": "blocks", "layers": "-1,0-2", "out": tmp_path / "s"}
    found = feelscope.import_directions(CASES / "block_inputs.pt", **options)
    assert found.directions[:, 0, 0].tolist() == [1, 2, 3, 9]


def test_a_calibrated_set_reads_neutral_text_as_zero_and_one_and_says_its_null_is_random(
    tiny, tmp_path, monkeypatch
):
    texts = neutral_texts()
    options = {"model": tiny(), "out": tmp_path / "set.safetensors", "dtype": "float32"}
    chosen = {"calibrate": True, "neutral": write_lines(tmp_path / "n.jsonl", texts)}
    found = feelscope.import_directions(CASES / "control.gguf", **options, **chosen)
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny())
    each = [
        reference_states(reference_model(tiny()), tokenizer.encode(x["text"].strip()))
        for x in texts
    ]
    states = torch.cat([x[2, x.shape[1] // 4 :] for x in each]).numpy() - found.center[1]
    readings = states @ np.vstack([found.directions[1], found.null]).T
    assert np.abs(readings.mean(0)).max() < 1e-3 and readings.std(0, ddof=1) == pytest.approx(
        1, abs=1e-3
    )
    axes = np.linalg.eigh(np.cov(states.T))[1]
    assert (found.null @ axes[:, -1]).var() > 5 * (found.null @ axes[:, 0]).var()
    assert (found.steering[1] == 3).all() and found.primary_layer == 2
    assert (
        feelscope.import_directions(CASES / "control.gguf", **options, **chosen).hash == found.hash
    )
    with pytest.raises(feelscope.UserError, match=r"neutral was \w+, now not set"):
        feelscope.import_directions(CASES / "control.gguf", **options)
    run = feelscope.import_run(write_lines(tmp_path / "c.jsonl", random_chats(2)), tmp_path / "run")
    feelscope.project(run, options["out"], model=tiny(), dtype="float32")
    assert "theirs are random ones" in visible_words(feelscope.report(run, tmp_path / "r").page)


def test_an_export_has_the_tensors_that_llama_cpp_takes_and_comes_back_the_same(tiny, tmp_path):
    steering = np.random.default_rng(1).standard_normal((LAYERS, 2, HIDDEN), np.float32)
    source, out = write_directions(tmp_path / "s", count=2, steering=steering), tmp_path / "d1.gguf"
    assert feelscope.export_directions(source, direction="d1", out=out) == [1, 2, 3]
    found = [(x.name, x.tensor_type.name, x.shape.tolist()) for x in gguf.GGUFReader(out).tensors]
    assert found == [(f"direction.{n}", "F32", [HIDDEN]) for n in (1, 2, 3)]
    feelscope.import_directions(out, model=tiny(), out=tmp_path / "back")
    assert np.array_equal(Directions.load(tmp_path / "back").directions[:, 0], steering[1:, 1])
    for options, message in (
        ({}, "one of: d0, d1"),
        ({"direction": "d0"}, "exists"),
        ({"direction": "d0", "layers": "0-1", "overwrite": True}, "cannot steer block 0"),
    ):
        with pytest.raises(feelscope.UserError, match=message):
            feelscope.export_directions(source, out=out, **options)
