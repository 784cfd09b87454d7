"""Rows of an SAE's decoder, in each tool's layout. The SAE is always of block 2's output."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

import feelscope
from feelscope.cli.main import main
from feelscope.engine.directions import Directions
from support.tiny import HIDDEN

# As many features as coordinates, so that a decoder that was read the wrong way round would fit.
DECODER = torch.randn(HIDDEN, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16().float()
ENCODER = torch.zeros(HIDDEN, HIDDEN)
PLAIN = {"W_dec": DECODER, "W_enc": ENCODER}
LINEAR = {"decoder.weight": DECODER.T, "encoder.weight": ENCODER}
SCOPE = "gemma-scope-2b-pt-{}/snapshots/0a/{}/width_16k/average_l0_71/params.npz"
LENS = "sae_weights.safetensors"


def scope_2(reads, writes=None):
    return {"hf_hook_point_in": reads, "hf_hook_point_out": writes or reads}


def trainer(name, io="out"):
    return {"trainer": {"layer": 2, "submodule_name": name}, "buffer": {"io": io}}


def write(name, config=None, tensors=PLAIN):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, **{key: x.numpy() for key, x in tensors.items()})
    elif path.suffix == ".pt":
        torch.save(tensors, path)
    else:
        save_file({key: x.bfloat16().contiguous() for key, x in tensors.items()}, path)
    if config is not None:
        settings = "cfg.json" if path.name.startswith("sae") else "config.json"
        path.with_name(settings).write_text(json.dumps(config))
    return path


@pytest.fixture
def take(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = {"model": tiny(), "rows": [40, 3], "out": "set", "overwrite": True}
    return lambda path, **options: feelscope.import_directions(path, **usual | options)


def is_right(found):
    labels = (found.names, found.layers) == (["decoder-row-40", "decoder-row-3"], [2])
    return labels and np.array_equal(found.directions[0], DECODER[[40, 3]])


@pytest.mark.parametrize(
    ("name", "config", "tensors"),
    [
        (SCOPE.format("res", "layer_2"), None, PLAIN),
        (SCOPE.format("res", "layer_2"), None, PLAIN | {"W_dec": DECODER.T.contiguous().T}),
        ("a/params.safetensors", scope_2("model.layers.2.output"), {"w_dec": DECODER} | LINEAR),
        ("resid_post/layer_2_width_16k_l0_small/params.safetensors", None, PLAIN),
        (f"a/{LENS}", {"metadata": {"hook_name": "blocks.2.hook_resid_post"}}, PLAIN),
        (f"a/{LENS}", {"hook_point": "blocks.3.hook_resid_pre"}, PLAIN),
        ("layers.2/sae.safetensors", {"transcode": False}, PLAIN),
        ("h.2/seed1/sae.safetensors", {}, PLAIN),
        ("trainer_0/ae.pt", trainer("resid_post_layer_2"), LINEAR),
        ("trainer_0/ae.pt", trainer(None), PLAIN),
        ("resid_out_layer2/10_32768/ae.pt", {}, LINEAR),
    ],
)
def test_each_layout_gives_its_rows_at_its_block(take, name, config, tensors):
    path = write(name, config, tensors)
    assert is_right(take(path)) and is_right(take(path.parent))
    with pytest.raises(feelscope.UserError, match=r"is an SAE.*--rows 12,4051"):
        take(path.parent, rows=None)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (SCOPE.format("mlp", "layer_2"), None),
        (SCOPE.format("att", "layer_2"), None),
        (SCOPE.format("transcoders", "layer_2"), None),
        (SCOPE.format("res", "embedding"), None),
        ("mlp_out/layer_2_width_16k_l0_small/params.safetensors", None),
        ("params.safetensors", scope_2("model.layers.2.post_feedforward_layernorm.output")),
        ("params.safetensors", scope_2("model.layers.1.output", "model.layers.2.output")),
        (LENS, {"hook_name": "blocks.2.hook_resid_mid"}),
        (LENS, {"hook_name": "blocks.0.hook_resid_pre"}),
        ("layers.2.mlp/sae.safetensors", {}),
        ("embed_tokens/sae.safetensors", {}),
        ("layers.2/sae.safetensors", {"transcode": True}),
        ("ae.pt", trainer("attn_out_layer_2")),
    ],
)
def test_another_site_is_refused(take, name, config):
    with pytest.raises(feelscope.UserError, match="of another site"):
        take(write(name, config), layers=[2], counting="blocks")


@pytest.mark.parametrize(
    ("name", "config"), [("layer_3/a.npz", None), ("ae.pt", trainer("", "in"))]
)
def test_a_layer_that_the_files_leave_in_doubt_must_be_given(take, name, config):
    with pytest.raises(feelscope.UserError, match="--layers N --counting blocks"):
        take(write(name, config))
    assert is_right(take(name, layers="3", counting="hidden-states"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": [HIDDEN]}, f"has rows 0 to {HIDDEN - 1}, and no row {HIDDEN}"),
        ({"rows": "-1"}, "--rows 12,4051"),
        ({"rows": "1.5"}, "--rows 12,4051"),
        ({"rows": []}, "--rows 12,4051"),
        ({"layers": "1"}, "is of block 2"),
        ({"counting": "from-one"}, "is of block 2"),
        ({"names": ["sad", "calm"]}, "Leave out --names"),
        ({}, "was made for 'other'"),
    ],
)
def test_a_mistake_is_refused(take, options, message):
    path = write(LENS, {"hook_name": "blocks.2.hook_resid_post", "model_name": "other"})
    with pytest.raises(feelscope.UserError, match=message):
        take(path, **options)
    assert not Path("set").exists()


def test_only_a_decoder_of_numbers_has_rows(take):
    with pytest.raises(feelscope.UserError, match="has no decoder"):
        take(write("a.npz", None, {"calm": DECODER}))
    np.savez("b.npz", W_dec=np.array([[print]]))
    torch.save({"W_dec": DECODER, "call": Path.touch}, "b.pt")
    for name in ("b.npz", "b.pt"):
        with pytest.raises(feelscope.UserError, match="pickled objects"):
            take(name)
    with pytest.raises(feelscope.UserError, match="no matrix"):
        take(write("c.npz", None, {"W_dec": DECODER[0]}))


def test_the_command_reads_a_few_rows_of_a_large_file_in_little_memory(take, tiny, caplog):
    path = write("layer_2/width_65k/a/params.npz", None, {"W_dec": DECODER.repeat(1400, 1)})
    take(path)  # which imports all that is needed
    assert "not that feature's activation" in caplog.text and "not name its site" in caplog.text
    line = f"directions import {path} --model {tiny()} --rows 3,{HIDDEN * 1000 + 5} --out large"
    tracemalloc.start()
    printed = CliRunner().invoke(main, line.split(), catch_exceptions=False).stdout
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert "decoder-row-3, decoder-row-48005 at the outputs of blocks 2" in printed
    assert np.array_equal(Directions.load("large").directions[0], DECODER[[3, 5]])
    np.savez_compressed(path, W_dec=DECODER)
    assert is_right(take(path))
