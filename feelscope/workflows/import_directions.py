"""`feelscope directions import`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from feelscope.directions.corpus import DEFAULT_NEUTRAL, neutral_hash
from feelscope.directions.extractor import Loader
from feelscope.directions.importing import read_vectors
from feelscope.directions.probes import Probe, Vectors
from feelscope.directions.sae import DecoderRows, read_sae
from feelscope.directions.scaling import scaled
from feelscope.directions.vector_files import GGUF
from feelscope.engine.directions import Directions
from feelscope.engine.options import GivenModel, Loading
from feelscope.engine.shrinking import shrinks_packs
from feelscope.errors import UserError
from feelscope.files import digest, exclusive
from feelscope.keywords import keywords_of
from feelscope.models.copies import tensors_hash_of
from feelscope.models.identity import ModelId, short_name
from feelscope.reading.options import numbers_in
from feelscope.settings import require_same

# For each way of counting: the lowest number in use, and the number of the first block's output.
COUNTINGS = {"blocks": (0, 0), "from-one": (1, 1), "hidden-states": (0, 1), "block-inputs": (0, 1)}


@keywords_of(Loading, without=["label", "template"])
@shrinks_packs
def import_directions(
    file: str | Path,
    *,
    model: GivenModel,
    out: str | Path,
    counting: str | None = None,
    names: Sequence[str] | None = None,
    layers: Sequence[int] | str | None = None,
    rows: Sequence[int] | str | None = None,
    calibrate: bool = False,
    neutral: str | Path | None = None,
    force: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Directions:
    """Convert another tool's vectors for `model`, from a file or a folder, and save them as `out`.

    `counting` is how the file, and `layers`, number the layers: "blocks" (from 0, as feelscope
    and GGUF do), "from-one", "hidden-states" (as transformers does, with the embeddings as 0) or
    "block-inputs". With `calibrate`, the model reads `neutral` texts to give them a zero, a unit
    and a null. Otherwise they are stored as they are. A linear probe keeps its scaler and
    intercept, and the result's `.logits(readings, layer)` gives its logits. `rows` are the
    features to take from an SAE's decoder.
    """
    file, out, layers = Path(file), Path(out), _in_order(layers)
    if sae := read_sae(file, rows):
        counting, layers = _place(sae, file, counting, layers, names)
    counting = _counting(file, counting)
    if neutral and not calibrate:
        raise UserError("--neutral goes with --calibrate.")
    texts = Path(neutral or DEFAULT_NEUTRAL)
    wanted = {"neutral": neutral_hash(texts) if calibrate else None}
    if out.is_dir() or out.resolve() == file.resolve():
        raise UserError(f"--out must name a new file, such as imported.safetensors, not {out}.")
    loading = Loading(model=model, **options)
    checkpoint = loading.open()
    pinned = {"revision": checkpoint.revision} if loading.revision else {}
    depth, hidden = checkpoint.layers, checkpoint.hidden
    lowest, first_block = COUNTINGS[counting]
    numbers = range(lowest, depth + first_block - (counting == "block-inputs"))
    if sae and layers:
        found = Probe({(layers[0], name): x for name, x in sae.vectors.items()}, {}, {})
        made_for = sae.model
    else:
        found, made_for = read_vectors(file, names, layers, numbers, short_name(str(model)))
    vectors, own_name = found.vectors, short_name(str(model)).casefold()
    if made_for and not force and PurePath(made_for).name.casefold() != own_name:
        raise UserError(
            f"{file} was made for {made_for!r}, not for {model}. Pass --force to use it anyway."
        )
    if other := next((len(v) for v in vectors.values() if len(v) != hidden), None):
        raise UserError(
            f"{file} has vectors of {other} numbers, but {model} has a hidden size of {hidden}. "
            "--model must be the model that they were made for."
        )
    blocks = _blocks(vectors, numbers, counting, f"{file} (counted as {counting}, for {model})")
    metadata = {"model": checkpoint.name, "method": "imported", "source_file": file.name}
    imported = _assemble(found, blocks, metadata | {"counting": counting} | pinned, file)
    with exclusive(out):
        if out.exists() and not overwrite:
            stored = Directions.load(out)
            require_same(
                stored.metadata | _identity(stored), _identity(imported) | wanted | pinned, out
            )
            return stored
        if calibrate:
            imported = scaled(imported, Loader(loading).extractor(checkpoint), texts)
        # Importing needs no weights, so these are recorded only if they are here.
        if tensors := tensors_hash_of(ModelId(checkpoint.name, pinned.get("revision"))):
            known = {"revision": checkpoint.revision, "tensors_hash": tensors}
            imported = replace(imported, metadata=imported.metadata | known)
        imported.save(out, overwrite)
    return imported


def _place(
    sae: DecoderRows,
    file: Path,
    counting: str | None,
    layers: Sequence[int] | None,
    names: Sequence[str] | None,
) -> tuple[str | None, Sequence[int]]:
    """An SAE's counting and its one layer, from its own files or else from the options."""
    if names:
        raise UserError("An SAE's rows are named by their numbers. Leave out --names.")
    if sae.block is None:
        if not layers or len(layers) > 1:
            raise UserError(
                f"{file} does not say which block's output it is of. If that is block N, counted "
                "from 0, add --layers N --counting blocks."
            )
        return counting, layers
    if counting not in (None, "blocks") or list(layers or [sae.block]) != [sae.block]:
        raise UserError(f"{file} is of block {sae.block}. Leave out --layers and --counting.")
    return "blocks", [sae.block]


def _counting(file: Path, given: str | None) -> str:
    if file.suffix.lower() == GGUF:
        if given not in (None, "blocks"):
            raise UserError("A GGUF control vector always counts blocks. Leave out --counting.")
        return "blocks"
    if given not in COUNTINGS:
        raise UserError(f"--counting must say how {file} numbers layers: {', '.join(COUNTINGS)}.")
    return given


def _in_order(layers: Sequence[int] | str | None) -> Sequence[int] | None:
    """The layers label the file's rows, so their order is kept. They may count from the end."""
    if not isinstance(layers, str):
        return layers
    if not (found := numbers_in(layers)) and layers:
        raise UserError(f"--layers takes numbers in file order, as in 7,14-20, not {layers!r}.")
    return found


def _blocks(vectors: Vectors, numbers: range, counting: str, what: str) -> dict[int, int]:
    """The file's own number for each block that it covers. Negative ones count from the end."""
    blocks: dict[int, int] = {}
    for own in sorted({layer for layer, _ in vectors}):
        if own not in numbers and not -len(numbers) <= own < 0:
            raise UserError(f"{what} names layer {own}, outside {numbers[0]} to {numbers[-1]}.")
        number = numbers[own] if own < 0 else own
        if number in {"hidden-states": (0, numbers[-1]), "block-inputs": (0,)}.get(counting, ()):
            where = "after the final norm" if number else "the embeddings"
            logging.getLogger(__name__).warning(
                "Hidden state %d is %s, not a block's output, and is left out.", own, where
            )
        elif not any(vector.any() for (layer, _), vector in vectors.items() if layer == own):
            logging.getLogger(__name__).warning("Layer %d has only zeros, and is left out.", own)
        elif blocks.setdefault(number - COUNTINGS[counting][1], own) != own:
            raise UserError(f"{what} names layer {number} twice, once from the end.")
    if not blocks:
        raise UserError(f"{what} has no vector at the output of a block.")
    return dict(sorted(blocks.items()))


def _assemble(
    found: Probe, blocks: dict[int, int], metadata: dict[str, str], file: Path
) -> Directions:
    vectors, parts = found.vectors, dict[str, Any]()
    names = list(dict.fromkeys(name for _, name in vectors))
    try:
        rows = [[vectors[own, name] for name in names] for own in blocks.values()]
        if found.centers:
            zero = np.zeros_like(rows[0][0])
            parts["center"] = np.array([found.centers.get(x, zero) for x in blocks.values()], "f4")
        if found.intercepts:
            values = [[found.intercepts.get((x, n), 0) for n in names] for x in blocks.values()]
            parts["intercept"] = np.array(values, "f4")
        if parts:  # calibrating changes these, so their first values are known by a hash
            metadata = metadata | {"probe": digest({k: x.tolist() for k, x in parts.items()})}
        return Directions(names, np.array(rows, "f4"), list(blocks), metadata=metadata, **parts)
    except KeyError as error:
        layer, name = error.args[0]
        raise UserError(f"{file} lacks {name!r} at layer {layer}, which others have.") from None
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def _identity(directions: Directions) -> dict[str, object]:
    """What identifies an import. A calibrated set keeps the vectors as they came, to steer."""
    raw = directions.directions if directions.steering is None else directions.steering
    return {
        "model": directions.metadata.get("model"),
        "layers": directions.layers,
        "directions": Directions(directions.names, raw, directions.layers).hash,
        "probe": directions.metadata.get("probe"),
        "neutral": directions.metadata.get("neutral"),
    }
