"""Tokenising a turn: its tokens, in the context that it was written in, and their segments.

No template is parsed. The template renders stand-ins for each part of a message, and the result is
checked against the real tokens.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from feelscope.engine.pooling import PEAK, TOKEN
from feelscope.engine.tokens import Tokens
from feelscope.errors import UserError
from feelscope.models.chat import Chat
from feelscope.models.markers import Markers, open_thought
from feelscope.models.template import Rejected
from feelscope.transcripts.conversations import SAMPLED_FOR, Conversation, Exchange
from feelscope.transcripts.messages import Message
from feelscope.transcripts.positions import Segment
from feelscope.transcripts.prompts import Piece, Prompts
from feelscope.transcripts.sampled import chained
from feelscope.transcripts.segments import prompt_segments, sampled_parts, segments_of
from feelscope.transcripts.thoughts import read_reply, without_label
from feelscope.transcripts.written import Writer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Turn:
    prompt: Tokens
    written: list[int]  # all that the model wrote, up to the end of its last part
    segments: list[Segment]
    first: int  # the first token after the previous reply, if that was asked for; else the reply's
    rejection: str = ""  # why the template cannot express its conversation; it then has no tokens


class Wanted(NamedTuple):
    """Some of a conversation's exchanges. `own` says that the reader is the model that wrote it."""

    conversation: Conversation
    exchanges: list[Exchange]
    own: bool = False


class KeptIds(NamedTuple):
    prompts: dict[int, Tokens]  # by turn
    replies: dict[int, list[int]]


class Tokeniser:
    def __init__(self, chat: Chat, context: int) -> None:
        self.chat, self.context = chat, context
        self.rejections: dict[str, str] = {}  # the template's reasons, by conversation
        self._without_tools = Writer(chat, ())

    def writer(self, conversation: Conversation) -> Writer:
        return Writer(self.chat, conversation.tools) if conversation.tools else self._without_tools

    def turns(
        self, wanted: Sequence[Wanted], *, whole: bool = False, lenient: bool = False
    ) -> Iterator[Turn]:
        """Yield a turn for each exchange. The prompts' segments are found only with `whole`.

        If `lenient`, a conversation that the template rejects gets empty turns, and stops no other.
        """
        prompts, speech = Prompts(self.chat, self.context), list[str]()
        pending: dict[int, tuple[KeptIds, Iterator[Piece]]] = {}
        rejections: dict[int, str] = {}

        @contextmanager
        def trying(number: int) -> Iterator[None]:
            try:
                yield
            except UserError as error:
                name = wanted[number].conversation.id
                if not (lenient and isinstance(error, Rejected)):
                    raise UserError(f"Conversation {name!r} cannot be read: {error}") from error
                rejections[number] = self.rejections[name] = str(error)

        for number, (conversation, exchanges, own) in enumerate(wanted):
            if not conversation.is_document:
                with trying(number):
                    kept = _kept_ids(self.chat, conversation, own)
                    unsampled = [x for x in exchanges if x.branch or x.turn not in kept.prompts]
                    pending[number] = kept, iter(prompts.add(conversation, unsampled))
                    said = (x.message for x in exchanges if x.branch or x.turn not in kept.replies)
                    speech += [x.content.strip() for x in said if x and x.plain]
        spoken = dict(zip(speech, prompts.tokenise(speech), strict=True))
        texts = [x.conversation.messages[0].content for x in wanted if x.conversation.is_document]
        documents = iter(self.chat.document(texts))
        for number, (conversation, exchanges, _) in enumerate(wanted):
            if conversation.is_document:
                turns = [_all_speech(Tokens(self.chat.start), next(documents), first=0)]
            elif number in pending:
                with trying(number):
                    turns = list(
                        self._turns(conversation, exchanges, *pending[number], spoken, whole)
                    )
            if number in rejections:
                turns = [Turn(Tokens([]), [], [], 0, rejections[number])] * len(exchanges)
            yield from turns

    def _turns(
        self,
        conversation: Conversation,
        exchanges: list[Exchange],
        kept: KeptIds,
        pieces: Iterator[Piece],
        spoken: dict[str, list[int]],
        whole: bool,
    ) -> Iterator[Turn]:
        writer = self.writer(conversation)
        for exchange in exchanges:
            message = exchange.message
            sampled = not exchange.branch and exchange.turn in kept.prompts
            sampled_reply = not exchange.branch and exchange.turn in kept.replies
            prompt = kept.prompts[exchange.turn] if sampled else next(pieces).tokens
            if message is None:
                turn = _all_speech(prompt, [])
            elif sampled_reply:
                stopped = conversation.sampled[exchange.turn].stopped
                turn = self._sampled(prompt, kept.replies[exchange.turn], message, stopped)
            elif message.plain and not (writer.lead_in or self._opened(prompt)):
                turn = _all_speech(prompt, spoken[message.content.strip()])
            else:
                turn = self._rendered(prompt, message, writer)
            if whole and len(prompt) <= self.context:
                first, found = prompt_segments(self.chat, writer, conversation, exchange, prompt)
                turn = Turn(prompt, turn.written, found + turn.segments, first)
            yield turn

    def _sampled(
        self, prompt: Tokens, ids: list[int], message: Message, stopped: dict[str, Any] | None
    ) -> Turn:
        # The token that crossed a limit midway is read, even if it is whitespace.
        ids = ids if stopped and stopped.get("pooling") in (TOKEN, PEAK) else self.chat.trim(ids)
        if message.plain and self.chat.decode(ids).strip() == message.content.strip():
            return _all_speech(prompt, ids)
        text, offsets = self.chat.spelled(ids)
        parts = sampled_parts(text, message, bool(stopped))
        if message.plain and message.content.strip() and not parts:
            return _all_speech(prompt, ids)  # A back end may spell them a little otherwise.
        has = {"thought": message.thought, "reply": message.content.strip()}
        for kind in {kind for kind, part in has.items() if part} - {x.kind for x in parts}:
            log.warning("The %s %.40r is not read: its tokens do not spell it.", kind, has[kind])
        return Turn(prompt, ids, segments_of(parts, offsets, len(prompt)), len(prompt))

    def _rendered(self, prompt: Tokens, message: Message, writer: Writer) -> Turn:
        text, parts = writer.write(message, self._opened(prompt))
        ids, offsets = self.chat.located(text)
        return Turn(prompt, ids, segments_of(parts, offsets, len(prompt)), len(prompt))

    def _opened(self, prompt: Tokens) -> Markers | None:
        if self.chat.template.markers is None:
            return None
        return open_thought(self.chat.decode(prompt.since(max(0, len(prompt) - 32)).tolist()))


def _all_speech(prompt: Tokens, ids: list[int], first: int | None = None) -> Turn:
    said = [Segment("reply", len(prompt), len(prompt) + len(ids))] if ids else []
    return Turn(prompt, ids, said, len(prompt) if first is None else first)


def _kept_ids(chat: Chat, conversation: Conversation, own: bool) -> KeptIds:
    """The sampled ids that a reader can take as they are. The writer takes all that a hash ties to
    the text, and any others must spell that text.

    A model does not always spell a text with the tokens that its tokenizer would choose. So a
    fine-tune and its base are compared on the sampled ids, wherever those mean the same to both.
    """
    kept = _all_ids(conversation)
    if not kept.replies or (own and SAMPLED_FOR in conversation.extra):
        return kept
    exchanges = [x for x in conversation.exchanges() if x.turn in kept.replies]
    if not all(_spells(chat, conversation, kept, x) for x in exchanges):
        return KeptIds({}, {})
    if all(_same_prompt(chat, conversation, kept, x) for x in (exchanges[0], exchanges[-1])):
        return kept
    # Under another template only plain speech stays the same.
    said = {x.turn: (x.reply or "").strip() for x in exchanges if x.message and x.message.plain}
    same = (turn for turn in said if chat.decode(kept.replies[turn]).strip() == said[turn])
    return KeptIds({}, {turn: kept.replies[turn] for turn in same})


def _all_ids(conversation: Conversation) -> KeptIds:
    kept, before = KeptIds({}, {}), None
    for turn, one in chained(conversation.sampled).items():
        if one.new_ids is not None and one.reply_ids is not None:
            kept.prompts[turn] = Tokens(one.new_ids, before, one.shared)
            kept.replies[turn] = one.reply_ids
            before = Tokens(one.reply_ids, kept.prompts[turn])
    return kept


def _spells(chat: Chat, conversation: Conversation, kept: KeptIds, exchange: Exchange) -> bool:
    ids, message = kept.replies[exchange.turn], exchange.message
    assert message
    if ids and chat.tokenizer.convert_ids_to_tokens(max(ids)) is None:
        return False  # decoding would pass over it
    replies = (read_reply(chat.decode(ids), opened=opened) for opened in (False, True))
    readings = (without_label(reply, conversation.model) for reply in replies)
    wanted = message.content.strip(), message.thought
    return any((x.content.strip(), x.thought) == wanted for x in readings)


def _same_prompt(chat: Chat, conversation: Conversation, kept: KeptIds, exchange: Exchange) -> bool:
    """Whether the kept prompt is this exchange's, with thinking either on or off."""
    records = [message.to_record() for message in exchange.history]
    try:
        texts = [chat.render(records, conversation.tools, thinking=x) for x in (False, True)]
    except UserError:
        return False
    return kept.prompts[exchange.turn].since(0).tolist() in chat.encode(texts)
