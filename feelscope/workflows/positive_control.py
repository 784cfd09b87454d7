"""Running the positive control for finished projections, and storing it beside them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from feelscope.analysis.directions.measuring import control_prompts, measure_control, typical_length
from feelscope.analysis.directions.reader import Encoder, Reader
from feelscope.analysis.positive_control import Control, read_control, write_control
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.directions import Directions
from feelscope.engine.loading import load_model
from feelscope.engine.store.hdf5 import open_projections
from feelscope.errors import UserError


def positive_control(
    projection_files: Iterable[str | Path],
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
    found, controls = Directions.load(directions), []
    reader, loaded = None, None
    for path in map(Path, projection_files):
        checkpoint, context_tokens = _setting(path, found, model)
        prompts = control_prompts(checkpoint, context_tokens)
        control = read_control(path, found.hash)
        wanted = checkpoint.name, typical_length(prompts)
        if control is None or (control.reader, control.context_tokens) != wanted:
            if reader is None or loaded != checkpoint.revision:
                reader = None  # frees the last model first
                reader = Reader(
                    load_model(checkpoint, dtype=dtype, kernels=kernels),
                    Encoder(checkpoint),
                    max_tokens,
                )
                loaded = checkpoint.revision
            control = measure_control(reader, found, prompts, checkpoint.name)
            write_control(path, control)
        controls.append(control)
    return controls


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
