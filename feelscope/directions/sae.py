"""Reading chosen rows of a sparse autoencoder's decoder, and finding the block that it is of."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feelscope.directions.vector_files import array_names, load_rows
from feelscope.errors import UserError
from feelscope.files import read_json

# As Gemma Scope 1 and 2, SAELens, sparsify and dictionary_learning name their files.
FILES = ("params.npz", "params.safetensors", "sae_weights.safetensors", "sae.safetensors", "ae.pt")
CONFIGS = ("cfg.json", "config.json")
# Each decoder's axis of features. The last is an nn.Linear, so its features are columns.
DECODERS = {"W_dec": 0, "w_dec": 0, "decoder.weight": 1}
ENCODERS = {"W_enc", "w_enc", "encoder.weight"}
HOOKS = ("hf_hook_point_in", "hook_name", "hook_point", "submodule_name")
# Gemma Scope and sparsify name the site only in their folders.
SITE_FOLDERS = re.compile(
    r"layer_\d+[/_]width_|(?<![^/.])(?:layers|blocks|h)\.\d+[^/]*"
    r"|(?<![^/])(?:(?:resid|mlp|attn)_(?:post|out|pre|mid)[^/]*|embed(?:ding|_tokens|_in)?/)"
)
OTHER_SITE = re.compile(
    r"(?<![a-z])(?:mlp|att|attn|attention|embed|embedding|transcoders?|mid)(?![a-z])"
    r"|\.\d+\.(?!(?:output|hook_resid_pre|hook_resid_post)\b)"  # a module inside the block
)

log = logging.getLogger(__name__)


class DecoderRows(NamedTuple):
    vectors: dict[str, np.ndarray]
    block: int | None  # whose output the SAE was trained on, if its files say
    model: str | None


def read_sae(path: Path, rows: Sequence[int] | str | None) -> DecoderRows | None:
    """Read `rows` of the SAE in a file or its folder. Other files, with no `rows`, give None."""
    file = next((path / name for name in FILES if (path / name).is_file()), path)
    names = array_names(file)
    decoder = next((name for name in DECODERS if name in names), None)
    if rows is None and not (decoder and ENCODERS & names):
        return None
    if not decoder:
        raise UserError(
            f"--rows takes one SAE's file or folder, but {path} has no decoder under any of these "
            f"names: {', '.join(DECODERS)}."
        )
    config = _config(file)
    block, numbers = _block(file, config), _numbers(rows, file)
    vectors = load_rows(file, decoder, DECODERS[decoder], numbers)
    log.warning("A reading along a decoder row is not that feature's activation.")
    named = {f"decoder-row-{n}": vector for n, vector in zip(numbers, vectors, strict=True)}
    model = config.get("model_name") or config.get("lm_name")
    return DecoderRows(named, block, str(model) if model else None)


def _numbers(rows: Sequence[int] | str | None, file: Path) -> list[int]:
    given = rows.split(",") if isinstance(rows, str) else [] if rows is None else rows
    words = [str(row).strip() for row in given]
    if not (words and all(word.isdecimal() for word in words)):
        raise UserError(f"{file} is an SAE. Choose its features by number, as in --rows 12,4051.")
    return list(dict.fromkeys(map(int, words)))


def _config(file: Path) -> dict[str, Any]:
    """The settings beside the weights, with the tables that some tools nest them in laid flat."""
    path = next((x for name in CONFIGS if (x := file.with_name(name)).is_file()), None)
    config = read_json(path) if path else {}
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold a JSON object, as an SAE's settings do.")
    for table in ("metadata", "trainer", "buffer"):
        if isinstance(config.get(table), dict):
            config = config | config[table]
    return config


def _block(file: Path, config: dict[str, Any]) -> int | None:
    """The block whose output an SAE is of. One that is said to be of any other site is refused."""
    hook = next((str(config[key]) for key in HOOKS if config.get(key)), "")
    site = hook or _site_in_path(file)
    writes = config.get("hf_hook_point_out") or config.get("hook_name_out") or hook
    if config.get("transcode") or writes != hook:
        site = f"a transcoder at {site}"
    number = re.search(r"(?:layers?|blocks|\bh)[._]?(\d+)", site)
    layer = int(number[1]) if number else config.get("layer")
    block = layer - ("resid_pre" in site) if isinstance(layer, int) else None
    if OTHER_SITE.search(site.lower()) or block == -1:
        raise UserError(
            f"{file} is of another site ({site}), and feelscope reads only the residual stream at "
            "a block's output. Choose an SAE of that."
        )
    if config.get("io", "out") != "out":  # dictionary_learning read the input of some module
        return None
    if not re.search(r"resid|-res\b|\.\d", site):
        log.warning("%s does not name its site, which is taken to be the residual stream.", file)
    return block


def _site_in_path(file: Path) -> str:
    folders = file.absolute().parent.parts  # not resolved, since the Hub's cache holds links
    release = [x for x in folders if re.search(r"gemma-scope-\d+b-", x)]
    return " ".join(release[-1:] + SITE_FOLDERS.findall("/".join(folders[-3:]) + "/"))
