"""Reading per-token projections, which are too big to merge and stay in block files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feelscope.engine.store.hdf5 import open_projections, stored_settings
from feelscope.engine.store.layout import Layout
from feelscope.engine.store.shelf import Shelf
from feelscope.settings import differences


class Trace(NamedTuple):
    conversation: str
    turn: int
    pieces: list[str]  # the text of each of the reply's tokens
    layers: list[int]
    values: np.ndarray  # [token, layer, direction]


def read_traces(path: Path) -> Iterator[Trace]:
    """The traces that `project --tokens` stored beside a projections file, if any."""
    shelf = Shelf.open(Layout(path.parent).tokens(path.stem))
    if shelf is None:
        return
    settings = dict(shelf.plan.settings)
    layers = settings.pop("layers")
    if differences(stored_settings(path), settings):
        return  # left from before the file was overwritten
    with open_projections(path) as file:
        current = set(file["fingerprint"][:].tolist())
    for block in filter(shelf.has, shelf.plan.blocks):
        rows, arrays = shelf.read(block)
        start = 0
        for row, pieces in zip(rows, json.loads(arrays["pieces"].tobytes()), strict=True):
            if pieces and row.fingerprint in current:  # a reply may have been changed since
                values = arrays["tokens"][start : start + len(pieces)]
                yield Trace(row.conversation, row.turn, pieces, layers, values)
            start += len(pieces)
