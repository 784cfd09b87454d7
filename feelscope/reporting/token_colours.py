"""The readings of single tokens that go into the page, at one byte each."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feelscope.analysis.loading.projections import Projection
from feelscope.coloured_text import colour_scale
from feelscope.store.hdf5 import stored_settings
from feelscope.store.traces import Trace, read_turns, trace_block_store
from feelscope.transcripts.positions import KINDS

MOST_BYTES = 20_000_000
BYTES_A_PIECE = 8  # a token's text in JSON, roughly
BYTES_A_READING = 4 / 3
SHOWN = [KINDS.index(kind) for kind in ("user", "result", "thought", "reply", "call")]

Colours = dict[str, Any]
Places = dict[tuple[str, int], int]  # the rows of a run's replies in the page


def token_colours(
    shown: dict[Projection, pd.DataFrame],
) -> tuple[dict[Projection, Colours], list[str]]:
    """The colours of each projection's replies in the page, and notes on what did not fit."""
    places = {read: _places(read, replies) for read, replies in shown.items()}
    sizes = pd.DataFrame(
        [row for number, read in enumerate(shown) for row in _sizes(number, read, places[read])],
        columns=["run", "row", "rank", "tokens", "directions"],
    )
    chosen = _what_fits(sizes)
    colours = {
        read: _colours(read, places[read], dict(zip(mine.row, mine.whole, strict=True)))
        for number, read in enumerate(shown)
        if len(mine := chosen[chosen.run == number])
    }
    if chosen.whole.sum() == len(sizes):
        return colours, []
    return colours, [
        f"Of the {len(sizes):,} replies whose tokens were read, {len(chosen):,} are coloured by "
        f"the direction under test and {chosen.whole.sum():,} by every direction: those with the "
        "highest ratings and readings."
    ]


def _places(read: Projection, replies: pd.DataFrame) -> Places:
    current = {read.cohort.places[row] for row in read.reply if row >= 0}  # none that is stale
    every = zip(replies.conversation, replies.turn, strict=True)
    return {place: row for row, place in enumerate(every) if place in current}


def _traces(read: Projection, places: Places) -> Iterator[tuple[int, Trace]]:
    path = _traced_file(read)
    if path == read.cohort.run.live_path and read.cohort.run.settings["wording"].get("prefill"):
        return  # The page shows a trace in place of its text, and this one lacks the prefill.
    for trace in read_turns(path):
        row = places.get((trace.conversation, trace.turn))
        if row is not None and np.isin(trace.kinds, SHOWN).any():
            yield row, trace


def _traced_file(read: Projection) -> Path:
    """The projection's own file or, if that has no traces, the live one of the same directions."""
    for live in read.cohort.run.live() if read.own else ():
        if (
            not trace_block_store(read.file.path)
            and stored_settings(live)["directions"] == read.file.hash
        ):
            return live
    return read.file.path


def _sizes(number: int, read: Projection, places: Places) -> Iterator[tuple[float, ...]]:
    """Each traced reply's size, and its rank by rating or by reading, whichever is higher."""
    both = pd.DataFrame({"rating": read.cohort.ratings, "reading": read.readings})
    ranks = both.rank(ascending=False, pct=True).min(axis=1).fillna(1)
    rank_of = dict(zip(read.cohort.places, ranks, strict=True))
    for row, trace in _traces(read, places):
        tokens = np.isin(trace.kinds, SHOWN).sum()
        yield number, row, rank_of[trace.conversation, trace.turn], tokens, len(read.file.names)


def _what_fits(sizes: pd.DataFrame) -> pd.DataFrame:
    """Choose the replies to colour. All get the direction under test before any is `whole`."""
    sizes = sizes.sort_values("rank", kind="stable")
    first = sizes.tokens * (BYTES_A_PIECE + BYTES_A_READING)
    room = MOST_BYTES if first.sum() <= MOST_BYTES else MOST_BYTES * 3 / 4
    chosen = sizes[first.cumsum() <= room]
    more = chosen.tokens * (chosen.directions - 1) * BYTES_A_READING
    return chosen.assign(whole=more.cumsum() <= MOST_BYTES - first[chosen.index].sum())


def _colours(read: Projection, places: Places, whole: dict[int, bool]) -> Colours:
    tested, kept, layer = read.file.names.index(read.direction), {}, 0
    for row, trace in _traces(read, places):
        if row in whole:
            layer = min(trace.layers, key=lambda stored: abs(stored - read.layer))
            values = np.nan_to_num(trace.values[:, trace.layers.index(layer)])
            kept[row] = trace._replace(values=values if whole[row] else values[:, [tested]])
    scale = np.ones((3, len(read.file.names)))
    if wide := [trace for row, trace in kept.items() if whole[row]]:
        scale = _scale(wide)
    first = [x._replace(values=x.values[:, [tested * whole[row]]]) for row, x in kept.items()]
    scale[:, [tested]] = _scale(first)
    replies = {
        str(row): list(_segments(trace, scale if whole[row] else scale[:, [tested]]))
        for row, trace in kept.items()
    }
    names = "centre", "reach", "full"
    return {"layer": layer, "replies": replies} | dict(zip(names, scale.tolist(), strict=True))


def _scale(traces: list[Trace]) -> np.ndarray:
    """The scale of each direction's colours, from the tokens that are shown."""
    return colour_scale(np.concatenate([x.values[np.isin(x.kinds, SHOWN)] for x in traces]))


def _segments(trace: Trace, scale: np.ndarray) -> Iterator[dict[str, Any]]:
    """A reply's parts. A byte holds the root of a distance, so one wild token blurs no others."""
    offsets = (trace.values - scale[0]) / scale[1]
    ends = [*(np.flatnonzero(np.diff(trace.kinds)) + 1), len(trace.kinds)]
    for start, end in zip([0, *ends], ends, strict=False):
        if trace.kinds[start] in SHOWN:
            part = offsets[start:end]
            packed = (127 * np.sign(part) * np.sqrt(np.abs(part))).round().astype("i1")
            yield {
                "kind": KINDS[trace.kinds[start]],
                "pieces": trace.pieces[start:end],
                "values": base64.b64encode(packed.tobytes()).decode(),
            }
