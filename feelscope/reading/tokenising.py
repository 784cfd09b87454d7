"""A block's rows, and the tokens that are read for each."""

import json
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from feelscope.engine.collecting import Span
from feelscope.engine.tokens import Tokens
from feelscope.reading.source import Block
from feelscope.store.blocks import RowLabels
from feelscope.transcripts.conversations import Conversation, Exchange, fingerprints
from feelscope.transcripts.positions import NO_TOKENS, POSITIONS, kinds_of, needs_prompt, tokens_at
from feelscope.transcripts.turns import Tokeniser, Turn, Wanted


class Tokenised(NamedTuple):
    rows: list[RowLabels]
    spans: list[Span]
    # Of the traced tokens, as a block file stores them. Spelling each token is slow, so it is left
    # until the device has its work.
    labels: Callable[[], dict[str, np.ndarray]]
    marked: list[int]  # the rows that only speak, but in which the template puts markup


def tokenise(
    block: Block,
    tokeniser: Tokeniser,
    own: Container[str | None] = (),
    positions: Sequence[str] = POSITIONS,
    traced: bool = False,
) -> Tokenised:
    """Tokenise a block. `own` has the names by which conversations know this reader."""
    wanted = [Wanted(x, list(block.exchanges_of(x)), x.model in own) for x in block.conversations]
    turns = tokeniser.turns(wanted, whole=traced or needs_prompt(positions), lenient=True)
    rows, spans, marked, kinds = list[RowLabels](), [], [], [np.empty(0, np.uint8)]
    for conversation, exchanges, _ in wanted:
        marks = fingerprints(conversation)
        for exchange, turn in zip(exchanges, turns, strict=False):
            if exchange.message and exchange.message.plain and _has_markup(turn, tokeniser):
                marked.append(len(rows))
            rows.append(row_labels(conversation, exchange, turn, tokeniser.context, marks))
            at = [x for x in positions if x != "prompt_end" or not conversation.is_document]
            groups = {name: tokens_at(name, turn.segments, len(turn.prompt)) for name in at}
            first = turn.first if traced and not exchange.branch else None
            spans.append(_span(turn, [groups.get(x) for x in positions], first, tokeniser.context))
            if traced:
                kinds.append(kinds_of(turn.segments, spans[-1].traced, len(spans[-1].sequence)))
    labels = partial(_labels, spans, kinds, tokeniser) if traced else dict
    return Tokenised(rows, spans, labels, marked)


def _has_markup(turn: Turn, tokeniser: Tokeniser) -> bool:
    """Whether anything but space was written around what was said."""
    start = len(turn.prompt)
    said = [x for x in turn.segments if x.kind == "reply" and x.stop > start]
    first, last = (max(0, said[0].start - start), said[-1].stop - start) if said else (0, 0)
    around = [*turn.written[:first], *turn.written[last:]]
    return bool(around and tokeniser.chat.decode(around).strip())


def row_labels(
    conversation: Conversation, exchange: Exchange, turn: Turn, context: int, marks: list[int]
) -> RowLabels:
    prompt, written = len(turn.prompt), len(turn.written)
    sampled = None if exchange.branch else conversation.sampled.get(exchange.turn)
    if turn.rejection:
        status = "rejected"
    elif prompt + written > context:
        status = "too_long"
    elif exchange.message is None:
        status = "unanswered"
    elif sampled and sampled.stopped:
        status = "stopped"
    elif not written:
        status = "empty"
    else:
        status = "cut" if sampled and sampled.cut else "ok"
    mark = 0 if exchange.branch else marks[exchange.last_message]
    return RowLabels(conversation.id, exchange.turn, exchange.branch, prompt, written, status, mark)


def _span(turn: Turn, groups: list[np.ndarray | None], traced: int | None, context: int) -> Span:
    """A turn's span, with nothing cut to fit. The reply ends at the last token that is wanted, but
    the prompt is read whole, as the model read it: with LongRoPE its length matters."""
    prompt = len(turn.prompt)
    fits = next(n for n in (prompt + len(turn.written), prompt, 0) if n <= context)
    read = [x if x is not None and len(x) and x[-1] < fits else NO_TOKENS for x in groups]
    ends = (max(prompt, int(x[-1]) + 1) for x in read if len(x))
    stop = fits if traced is not None else max(ends, default=0)
    sequence = Tokens(turn.written[: max(0, stop - prompt)], turn.prompt, min(prompt, stop))
    return Span(sequence, prompt, read, stop if traced is None else min(traced, stop))


def _labels(
    spans: list[Span], kinds: list[np.ndarray], tokeniser: Tokeniser
) -> dict[str, np.ndarray]:
    ids = [span.sequence.since(span.traced) for span in spans]
    pieces = json.dumps([tokeniser.chat.pieces(x.tolist()) for x in ids])
    return {
        "ids": np.concatenate(ids),
        "kinds": np.concatenate(kinds),
        "pieces": np.frombuffer(pieces.encode(), np.uint8),
    }
