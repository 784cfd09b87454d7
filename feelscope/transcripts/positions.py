"""Positions: a kind of part, and whether its last token is read or the mean of them all."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from feelscope.errors import UserError

POSITIONS = ("prompt_end", "reply_end", "reply_mean")  # unless the settings name others
KINDS = ("system", "user", "result", "thought", "reply", "call", "markup")  # stored by their place
PARTS = ("reply", "thought", "call", "user", "result")
WRITTEN = "written"  # all that the model wrote in a turn, whatever its parts
NAMES = ("prompt_end", *(f"{x}_{how}" for x in (*PARTS, WRITTEN) for how in ("end", "mean")))
NO_TOKENS = np.empty(0, int)

At = str | Iterable[str] | None


class Segment(NamedTuple):
    """A part's tokens."""

    kind: str
    start: int  # counted from the start of the prompt
    stop: int


def parse_positions(at: At, option: str) -> tuple[str, ...]:
    """Parse positions' names, in a list or with commas. None gives the default three."""
    if at is None:
        return POSITIONS
    given = at if isinstance(at, Iterable) and not isinstance(at, str) else [at]
    names = [name.strip() for item in given for name in str(item).split(",") if name.strip()]
    if wrong := next((name for name in names if name not in NAMES), None):
        raise UserError(f"{option} takes names out of {', '.join(NAMES)}, not {wrong!r}.")
    if not names:
        raise UserError(f"{option} names no position. There are: {', '.join(NAMES)}.")
    return tuple(dict.fromkeys(names))


def needs_prompt(positions: Iterable[str]) -> bool:
    """Whether any of these positions lies among the messages before a reply."""
    return any(name.startswith(("user_", "result_")) for name in positions)


def tokens_at(position: str, segments: Sequence[Segment], prompt: int) -> np.ndarray:
    """The numbers of the tokens whose mean state is read. There are none if the turn lacks it."""
    kind, _, how = position.partition("_")
    if kind == "prompt":
        return np.arange(max(0, prompt - 1), prompt)
    if kind == WRITTEN:
        segments = [Segment(kind, prompt, max((x.stop for x in segments), default=0))]
    ranges = [np.arange(x.start, x.stop) for x in segments if x.kind == kind]
    tokens = np.unique(np.concatenate(ranges)) if len(ranges) > 1 else next(iter(ranges), NO_TOKENS)
    return tokens[-1:] if how == "end" else tokens


def kinds_of(segments: Sequence[Segment], start: int, stop: int) -> np.ndarray:
    """The kind of each of these tokens, as its place in KINDS."""
    kinds = np.full(stop - start, KINDS.index("markup"), np.uint8)
    for kind, first, last in segments:
        kinds[max(0, first - start) : max(0, last - start)] = KINDS.index(kind)
    return kinds
