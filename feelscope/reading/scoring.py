"""A probe's score for each reply, from its kept states or from its tokens."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from feelscope.engine.directions import Directions
from feelscope.engine.pooling import LAST, MEAN, PEAK, pool
from feelscope.reading.on_demand import ReaderOnDemand
from feelscope.reading.source import Block, Source
from feelscope.reading.written_states import KEEP, find_stored, states_of, was_read
from feelscope.store.blocks import BlockStore, RowLabels, trace_bytes
from feelscope.store.traces import Trace

AROUND = 8  # tokens on each side of a passage
EXCERPT = 300  # characters of a reply whose tokens were not read
TRACED_AT_ONCE = 2**29  # bytes
LONGEST = "longest"  # in a probe's metadata: the most tokens in a reply that its pooling has met
BY_TOKEN = "the peak is read token by token"


class ScoredReply(NamedTuple):
    row: RowLabels
    logits: np.ndarray  # [K]; NaN if the reply could not be read
    passages: list[str]  # for each direction


def written_values(trace: Trace) -> np.ndarray | None:
    """The readings of the tokens that the model wrote, which end a turn's trace."""
    return trace.values[-trace.row.reply_tokens :] if trace.row and was_read(trace.row) else None


def score_replies(
    probe: Directions, source: Source, reader: ReaderOnDemand, take: Callable[[ScoredReply], None]
) -> None:
    """Hand over one reply at a time. The probe must have a primary layer and a pooling."""
    assert probe.primary_layer is not None
    layer, stores, done = probe.primary_layer, reader.kept(source), set[str]()
    kept = [n for n, block in enumerate(source.digests) if any(x.has(block) for x in stores)]
    for number, block in source.blocks(kept):
        if scored := list(_from_kept(probe, layer, stores, source.digests[number], block)):
            done.add(source.digests[number])
            for reply in scored:
                take(reply)

    def see(trace: Trace) -> None:
        if trace.row and not trace.row.branch and trace.row.status != "unanswered":
            take(_from_trace(probe, layer, trace, trace.row))

    if any(x.replies and source.digests[n] not in done for n, x in enumerate(source.sizes)):
        lacking = f"{source.path} has no kept states that fit: {KEEP}"
        why = BY_TOKEN if probe.pooling == PEAK else lacking
        directions, center = probe.at(layer)
        one = Directions(probe.names, directions[None], [layer], center[None])
        reader.loaded(layer + 1, why).each_trace(source, one, None, see, without=done)


def peaks_of(
    candidates: Directions, source: Source, places: list[tuple[str, int]], reader: ReaderOnDemand
) -> np.ndarray:
    """Each of these replies' peak readings, as [reply, layer, direction]."""
    numbers, shape = {place: n for n, place in enumerate(places)}, candidates.directions.shape[:2]
    peaks = np.full((len(places), *shape), np.nan, np.float32)

    def see(trace: Trace) -> None:
        if trace[:2] in numbers and (values := written_values(trace)) is not None:
            for layer in range(shape[0]):  # a layer at a time, as the sums are in float64
                peak, _ = pool(values[:, layer], PEAK, candidates.window)
                peaks[numbers[trace[:2]], layer] = peak

    characters = TRACED_AT_ONCE // trace_bytes(1, *shape)  # A token has at least one.
    part = source.part({conversation for conversation, _ in places}, characters)
    loaded = reader.loaded(max(candidates.layer_numbers) + 1, BY_TOKEN)
    loaded.each_trace(part, candidates, None, see)
    return peaks


def _from_kept(
    probe: Directions, layer: int, stores: list[BlockStore], digest: str, block: Block
) -> Iterator[ScoredReply]:
    """All of a block's replies, or none if kept states cannot give them all."""
    exchanges = ((c.id, x) for c in block.conversations for x in c.exchanges())
    said = {(name, x.turn): x.message for name, x in exchanges if x.message}
    pooling = LAST if probe.pooling == LAST else MEAN
    found = find_stored(stores, [digest], {k: x.plain for k, x in said.items()}, [layer], [pooling])
    if not found or len(found) < len(said):
        return
    replies = [found[place] for place in said]
    if probe.pooling == PEAK and any(x.row.reply_tokens > probe.window for x in replies):
        return
    directions, center = probe.at(layer)
    logits = probe.logits((states_of(replies, layer, pooling) - center) @ directions.T, layer)
    for reply, message, own in zip(replies, said.values(), logits, strict=True):
        text = message.written
        excerpt = text[-EXCERPT:] if pooling == LAST else text[:EXCERPT]
        yield ScoredReply(reply.row, own, [excerpt] * len(own))


def _from_trace(probe: Directions, layer: int, trace: Trace, row: RowLabels) -> ScoredReply:
    """A mean rests on every token, so its passage is the one that adds most to it."""
    count = len(probe.names)
    if (values := written_values(trace)) is None:
        return ScoredReply(row, np.full(count, np.nan), [""] * count)
    logits, pieces = probe.logits(values[:, 0], layer), trace.pieces[-len(values) :]
    scores, ends = pool(logits, str(probe.pooling), probe.window)
    if probe.pooling == MEAN:
        _, ends = pool(logits, PEAK, probe.window)
    spans = ((max(0, end + 1 - probe.window - AROUND), end + 1 + AROUND) for end in ends)
    return ScoredReply(row, scores, ["".join(pieces[a:b]).strip() for a, b in spans])
