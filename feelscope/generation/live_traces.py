"""Live readings as traces, laid out like those of a second pass."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feelscope.generation.watching import Watch
from feelscope.reading.tokenising import row_labels
from feelscope.store.blocks import Result
from feelscope.transcripts.conversations import SAMPLED_FOR, Conversation, fingerprints, text_hash
from feelscope.transcripts.positions import kinds_of
from feelscope.transcripts.turns import Tokeniser, Wanted


def live_settings(watch: Watch) -> dict[str, Any]:
    """What a live trace records beside its model and its steering."""
    found = watch.directions
    read = {"directions": found.hash, "names": found.names, "layers": watch.layers}
    read |= {"pooling": found.pooling} if found.pooling else {}
    return read | {"primary_layer": found.primary_layer, "live": True}


def live_block(
    tokeniser: Tokeniser, conversation: Conversation, readings: Mapping[int, np.ndarray]
) -> Result:
    """A block of traces, with a row for each turn in `readings` and only its new tokens."""
    # The hash vouches for the sampled ids, so that they are read as they are.
    vouched = replace(conversation, extra={SAMPLED_FOR: text_hash(conversation.messages)})
    exchanges = [x for x in conversation.exchanges() if x.turn in readings]
    turns, marks = tokeniser.turns([Wanted(vouched, exchanges, True)]), fingerprints(conversation)
    rows, kinds, pieces, ids = [], [], [], []
    for exchange, turn in zip(exchanges, turns, strict=True):
        prompt, reply = len(turn.prompt), conversation.sampled[exchange.turn].reply_ids or []
        prefill = len(reply) - len(readings[exchange.turn])
        rows.append(row_labels(conversation, exchange, turn, tokeniser.context, marks))
        kinds.append(kinds_of(turn.segments, prompt + prefill, prompt + len(reply)))
        # Some tokenizers drop the space that a text's first token begins with.
        spelled = tokeniser.chat.pieces([*turn.prompt.since(prompt - 1).tolist(), *reply])
        pieces.append(spelled[1 + prefill :])
        ids += reply[prefill:]
    arrays = {
        "tokens": np.concatenate([readings[x.turn] for x in exchanges]),
        "ids": np.array(ids, np.int32),
        "kinds": np.concatenate(kinds),
        "pieces": np.frombuffer(json.dumps(pieces).encode(), np.uint8),
    }
    return Result(rows, arrays)
