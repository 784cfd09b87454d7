"""Running the positive control for finished projections, and storing it beside them."""

from pathlib import Path

import numpy as np

from feelscope.analysis.directions.extractor import Loader
from feelscope.analysis.directions.histories import control_prompts, typical_length
from feelscope.analysis.directions.measuring import measure_control
from feelscope.analysis.positive_control import Control, read_control, write_control
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.directions import Directions
from feelscope.engine.shrinking import shrinks_packs
from feelscope.engine.store.hdf5 import open_projections
from feelscope.errors import UserError
from feelscope.files import Paths, as_paths


@shrinks_packs
def positive_control(
    projection_files: Paths,
    directions: str | Path,
    *,
    model: str | None = None,
    dtype: str = "auto",
    kernels: str = "auto",
    max_tokens: int | None = None,
) -> list[Control]:
    """One control for each file, by its own reader and at its median prompt length.

    `model` is needed only if that reader's folder has moved. Stored results are reused.
    """
    found, loader = Directions.load(directions), Loader(dtype, kernels, max_tokens)
    return [stored_control(path, found, loader, model) for path in as_paths(projection_files)]


def stored_control(
    path: Path, directions: Directions, loader: Loader, model: str | None = None
) -> Control:
    """The control beside one projections file, measured now unless it is there."""
    checkpoint, context_tokens = _setting(path, directions, model)
    prompts = control_prompts(checkpoint, context_tokens)
    control = read_control(path, directions.hash)
    wanted = checkpoint.name, typical_length(prompts)
    if control is None or (control.reader, control.context_tokens) != wanted:
        control = measure_control(loader.extractor(checkpoint), directions, prompts)
        write_control(path, control)
    return control


def _setting(path: Path, directions: Directions, model: str | None) -> tuple[Checkpoint, int]:
    with open_projections(path) as file:
        attributes = dict(file.attrs)
        lengths = file["prompt_tokens"][:][file["branch"].asstr()[:] == ""]
    if attributes["directions_hash"] != directions.hash:
        raise UserError(f"{path} was projected on other directions.")
    checkpoint = Checkpoint(model or attributes["reader"], attributes["revision"])
    if checkpoint.revision != attributes["revision"]:
        raise UserError(f"{path} was read by other weights than those now in {checkpoint.name}.")
    return checkpoint, int(np.median(lengths))
