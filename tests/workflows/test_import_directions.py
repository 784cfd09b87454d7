from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from feelscope.cli.main import main
from feelscope.engine.directions import Directions
from feelscope.errors import UserError
from feelscope.workflows.import_directions import import_directions
from support.reference import reference_model, reference_states, relative_error

# Whole numbers, which every dtype holds exactly.
V = np.random.default_rng(0).integers(-99, 99, (4, 2, 48)).astype(np.float32)
T = torch.tensor(V)
NAMES = ["calm", "grief-stricken"]
CELLS = [(layer, k, name) for layer in (3, 1) for k, name in enumerate(NAMES)]


@pytest.fixture
def convert(tmp_path, tiny):
    def run(name, content, counting="blocks", **options):
        file, out = tmp_path / name, tmp_path / "out.safetensors"
        if file.suffix == ".npz":
            np.savez(file, **content)
        elif file.suffix == ".npy":
            np.save(file, content)
        else:
            torch.save(content, file)
        import_directions(file, model=tiny(), counting=counting, out=out, **options)
        return Directions.load(out)

    return run


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("v.npz", {f"layer_{n}__{name}": V[n, k] for n, k, name in CELLS}, {}),
        ("v.npz", {f"{name}_L{n + 1}": V[n, k] for n, k, name in CELLS}, {"counting": "from-one"}),
        ("v.npz", {"vectors": V[[3, 1]], "layers": [3, 1], "names": NAMES}, {}),
        ("v.npy", V[[1, 3]].astype(np.float16), {"names": NAMES, "layers": [1, 3]}),
        ("v.pt", {name: {-1: T[3, k], -3: T[1, k]} for k, name in enumerate(NAMES)}, {}),
        ("v.pt", {1: T[1].bfloat16(), 3: T[3], "note": "mine"}, {"names": NAMES}),
        ("v.pt", {name: [T[1, k], T[3, k]] for k, name in enumerate(NAMES)}, {"layers": [1, 3]}),
    ],
)
def test_each_layout_gives_the_same_directions(convert, tiny, name, content, options):
    found = convert(name, content, **options)
    assert (found.names, found.layers, found.metadata["model"]) == (NAMES, [1, 3], tiny())
    np.testing.assert_array_equal(found.directions, V[[1, 3]])


def test_hidden_states_are_matched_to_the_blocks_that_wrote_them(convert, tiny, caplog):
    model, ids = reference_model(tiny()), [2, 30, 40]
    hidden = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    found = convert("calm.pt", torch.stack(hidden)[:, :, -1], counting="hidden-states")
    assert (found.names, found.layers) == (["calm"], [0, 1, 2])
    assert relative_error(found.directions[:, 0], reference_states(model, ids)[:3, -1]) < 1e-6
    assert "the embeddings" in caplog.text
    assert "after the final norm" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.npy", V[:, 0, :40], "hidden size of 48"),
        ("v.npy", V[:3, 0], "--layers and --names"),
        ("v.npy", V[0, 0], "--layers and --names"),
        ("v.npy", V[:, 0] * np.nan, "NaN"),
        ("v.npz", {"layer_4": V[0, 0]}, "layer 4, outside 0 to 3"),
        ("v.npz", {"layer_1_a": V[0, 0], "layer_2_b": V[0, 0]}, "lacks 'b' at layer 1"),
        ("v.npz", {"layer_1_a": V[0, 0], "a_layer1": V[0, 0]}, "second vector"),
        ("v.pt", {3: T[0, 0], -1: T[0, 0]}, "layer 3 twice"),
        ("v.pt", {}, "holds no vectors"),
        ("v.txt", T, "must end in"),
    ],
)
def test_what_is_unclear_is_refused(convert, name, content, message):
    with pytest.raises(UserError, match=message):
        convert(name, content)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["v.pt", "v.npy", "v.npz"])
def test_pickled_code_is_not_run(convert, tmp_path, name):
    with pytest.raises(UserError, match="pickled objects"):
        convert(name, {"calm": Touch(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()


def test_other_vectors_do_not_replace_a_file_unasked(convert, tmp_path):
    convert("v.npy", V[:, 0])
    convert("v.npy", V[:, 0])  # the same again is no conflict
    with pytest.raises(UserError, match="--overwrite"):
        convert("v.npy", V[:, 1])
    kept = Directions.load(tmp_path / "out.safetensors")
    np.testing.assert_array_equal(kept.directions[:, 0], V[:, 0])
    assert (convert("v.npy", V[:, 1], overwrite=True).directions == V[:, 1:]).all()


def test_project_refuses_them_for_another_model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("v.npy", V[1])
    Path("c.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    line = f"directions import v.npy --model {tiny()} --counting from-one --layers 2 --names a,b"
    result = CliRunner().invoke(main, [*line.split(), "--out", "v.safetensors"])
    assert result.stdout == "v.safetensors: a, b at the outputs of blocks 1 (from 0)\n"
    line = f"project c.jsonl --model {tiny('gemma3')} --directions v.safetensors"
    assert "was made for" in CliRunner().invoke(main, line.split()).stderr


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"layer_1_a": T[1, 0], "layer_2_a": T[2, 0]}, {"layers": [1]}, "Leave out --layers"),
        ({"vectors": T[:2, 0], "layers": [1, 2]}, {"layers": [2, 1]}, "Leave out --layers"),
        ({"calm": T[:, 0]}, {"names": ["serene"]}, "Leave out --names"),
        ({3: {0: T[3, 0], 1: T[3, 1]}}, {}, "could each be its layer"),
        ({"calm_l2_layer_3": T[3, 0]}, {}, "could each be its layer"),
    ],
)
def test_labels_that_disagree_are_not_guessed_at(convert, content, options, message):
    with pytest.raises(UserError, match=message):
        convert("v.pt", content, **options)


def test_a_file_that_names_another_model_is_refused_unless_forced(convert):
    content = {"vector": T[2, 0], "layer": 2, "name": "calm"}
    theirs = content | {"metadata": {"model_name": "org/Other"}}
    with pytest.raises(UserError, match="made for 'org/Other'"):
        convert("v.pt", theirs)
    forced = convert("v.pt", theirs, force=True)
    assert (forced.names, forced.layers) == (["calm"], [2])
    assert convert("v.pt", content | {"model": "org/Tiny-Llama"}).hash == forced.hash
