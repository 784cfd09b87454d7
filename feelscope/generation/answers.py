"""One more reply to each of some conversations, kept in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from feelscope.errors import UserError
from feelscope.generation.base import Crossing, Failure, Reply, Request, Sampling, generate
from feelscope.generation.live_traces import live_block, live_settings
from feelscope.generation.replies import add_reply, history_of
from feelscope.generation.token_backend import LocalBackend
from feelscope.progress import progress
from feelscope.store.blocks import BlockPlan
from feelscope.store.traces import Trace, traces_in
from feelscope.transcripts.conversations import SAMPLED_FOR, STEERED_BY, Conversation
from feelscope.transcripts.turns import Tokeniser

if TYPE_CHECKING:
    import xarray


class LiveToken(NamedTuple):
    """A token that has just been written."""

    chat: int  # its place among the chats
    text: str  # a character that takes several tokens comes with the last of them
    token_id: int
    readings: np.ndarray  # [layer, direction]


OnToken = Callable[[LiveToken], object]


@dataclass(frozen=True)
class Generated:
    """Each list follows the order of the chats."""

    replies: list[str]  # what was said, without a thought or a tool call
    cut: list[bool]  # whether the reply reached `max_new_tokens`
    conversations: list[dict[str, Any]]  # the chats with their replies, as `read` takes them
    crossings: list[Crossing | None]  # where and why a limit ended the reply
    trace: "xarray.Dataset | None"  # of the new tokens, if they were watched

    @property
    def stopped(self) -> list[bool]:
        """Whether a limit ended the reply."""
        return [crossing is not None for crossing in self.crossings]

    def __repr__(self) -> str:
        stopped = "" if self.trace is None else f", stopped={self.stopped!r}"
        return f"Generated(replies={self.replies!r}, cut={self.cut!r}{stopped})"


def answer(
    backend: LocalBackend,
    model: str,
    chats: Sequence[Conversation],
    sampling: Sampling,
    seed: int,
    prefill: str,
    steered_by: str,
    settings: dict[str, Any],
    on_token: OnToken | None,
) -> Generated:
    """Each chat has a seed of its own, so copies of one chat get different replies.

    `steered_by` marks the records, so that a file of them is not taken for unsteered.
    `settings` describe the model and its steering, for the trace.
    """
    chats = [_to_continue(chat, model, steered_by) for chat in chats]
    replies: dict[int, Reply] = {}

    def request(number: int) -> tuple[int, Request]:
        chat, own_seed = chats[number], Random(f"{seed}/{number}").getrandbits(31)
        listener = _listener(backend, number, prefill, on_token) if on_token else None
        return number, Request(history_of(chat), sampling, own_seed, prefill, chat.tools, listener)

    with progress("Generating", len(chats) if len(chats) > backend.capacity else 0) as advance:
        for number, outcome in generate(backend, map(request, range(len(chats)))):
            chat = chats[number]
            if isinstance(outcome, Failure):
                raise UserError(f"The chat {chat.id!r} cannot be answered: {outcome.reason}.")
            add_reply(chat, outcome, model)
            replies[number] = outcome
            advance(tokens=len(outcome.reply_ids or ()))
    ordered = [replies[number] for number in range(len(chats))]
    return Generated(
        replies=[chat.messages[-1].content for chat in chats],
        cut=[reply.cut for reply in ordered],
        conversations=[_record(chat, number) for number, chat in enumerate(chats, 1)],
        crossings=[reply.stopped for reply in ordered],
        trace=_trace(backend, chats, ordered, settings),
    )


def _listener(
    backend: LocalBackend, chat: int, prefill: str, on_token: OnToken
) -> Callable[[int, np.ndarray], object]:
    spell = backend.chat.speller()
    # Some tokenizers drop the space that a text's first token begins with.
    for token in backend.chat.encode([prefill or "\n"])[0]:
        spell(token)
    return lambda token, readings: on_token(LiveToken(chat, spell(token), token, readings))


def _trace(
    backend: LocalBackend, chats: list[Conversation], replies: list[Reply], settings: dict[str, Any]
) -> "xarray.Dataset | None":
    if not (watch := backend.watching):
        return None
    from feelscope.store.datasets import tokens_dataset  # which imports pandas

    tokeniser, traces = Tokeniser(backend.chat, backend.context), list[Trace]()
    for chat, reply in zip(chats, replies, strict=True):
        assert reply.readings is not None
        block = live_block(tokeniser, chat, {max(chat.sampled): reply.readings})
        traces += traces_in(block, watch.layers)
    return tokens_dataset(traces, BlockPlan(settings | live_settings(watch), [], len(chats)))


def _to_continue(chat: Conversation, model: str, steered_by: str) -> Conversation:
    """A copy to add the reply to. Its turns may now have had different steering."""
    if all(exchange.message is not None for exchange in chat.exchanges()):
        raise UserError(
            f"The chat {chat.id!r} has no message that awaits a reply. End it with a user's "
            "message, and give the reply's first words, if any, as `prefill`."
        )
    extra = {key: x for key, x in chat.extra.items() if key != SAMPLED_FOR}
    if marks := {*chat.steered_by.split(), *steered_by.split()}:
        extra[STEERED_BY] = " ".join(sorted(marks))
    # Another model's ids mean nothing to this one, but a stopped reply stays marked.
    marked = {turn: chat.sampled[turn].without_ids() for turn in chat.stopped}
    sampled = dict(chat.sampled) if chat.model == model else marked
    return replace(chat, messages=[*chat.messages], model=model, sampled=sampled, extra=extra)


def _record(chat: Conversation, number: int) -> dict[str, Any]:
    """An id that only counts is left out, so that the records of two calls can be joined."""
    return {key: x for key, x in chat.to_record().items() if (key, x) != ("id", str(number))}
