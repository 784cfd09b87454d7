"""Which tokens belong to which part. A token belongs to a part if any of its characters does."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from feelscope.engine.tokens import Tokens
from feelscope.models.chat import Chat, Offsets
from feelscope.models.markers import ALL
from feelscope.transcripts.conversations import Conversation, Exchange
from feelscope.transcripts.messages import Message, Part, message_of, trimmed
from feelscope.transcripts.positions import Segment
from feelscope.transcripts.prompts import last_before, opening_of, window
from feelscope.transcripts.thoughts import find_parts
from feelscope.transcripts.written import Writer

KIND_OF = {"system": "system", "user": "user", "tool": "result", "assistant": "reply"}
# Unicode sets these aside for a program's own use, so no text should hold them.
_OPENINGS, _CLOSING = dict(zip(KIND_OF.values(), "\ufdd0\ufdd1\ufdd2\ufdd3", strict=True)), "\ufdd4"
_MARKED = re.compile(f"([\ufdd0-\ufdd3])([^\ufdd0-\ufdd4]*){_CLOSING}")


def segments_of(parts: Iterable[Part], offsets: Offsets, first: int) -> list[Segment]:
    """The tokens of each part. `offsets` are those of the tokens from number `first` on."""
    starts, stops = [x for x, _ in offsets], [x for _, x in offsets]
    found = (
        Segment(x.kind, first + bisect_right(stops, x.start), first + bisect_left(starts, x.stop))
        for x in parts
    )
    return [segment for segment in found if segment.stop > segment.start]


def sampled_parts(text: str, message: Message, stopped: bool) -> list[Part]:
    """Where the message's parts lie in the text of the tokens that it was sampled as.

    A `stopped` message has lost its calls, but its tokens still hold them.
    """
    for opened in (False, True):
        if (parts := find_parts(text, opened=opened)) is not None:
            found = message_of(text, parts)
            if (found.content, found.thought) == (message.content.strip(), message.thought):
                return parts
    # Markers that only the checkpoint's own parser knows.
    parts = _searched(text, [("thought", message.thought), ("reply", message.content)])
    if message.calls or stopped:  # they come last, after any closing marker
        start = parts[-1].stop if parts else 0
        closing = next((x.closing for x in ALL if text[start:].lstrip().startswith(x.closing)), "")
        parts += trimmed("call", text, text.index(closing, start) + len(closing), len(text))
    return parts


def prompt_segments(
    chat: Chat, writer: Writer, conversation: Conversation, exchange: Exchange, prompt: Tokens
) -> tuple[int, list[Segment]]:
    """The first of the prompt's tokens after the previous reply, and the segments from there on.

    The template renders the latest messages with a mark around each text. If that, without the
    marks, does not give the prompt's own tokens, the texts are searched for in those.
    """
    last = last_before("assistant", exchange.seen, exchange.start)
    previous, new = exchange.seen[last] if last >= 0 else None, exchange.since(last + 1)
    opening = [x if x.role == "user" else _marked(x) for x in opening_of(conversation)]
    shown = [*opening, _marked(previous)] if previous else []
    text, parts = _unmarked(window(chat, conversation, exchange, [*shown, *map(_marked, new)]))
    start = _end_of(previous, text, parts, writer)
    text, cut = _last_pieces(chat, text, start)
    ids, offsets = chat.located(text)
    parts = [Part(x.kind, x.start - cut, x.stop - cut) for x in parts if x.start >= start]
    first, start = len(prompt) - len(ids), start - cut
    if first < 0 or (first and not previous) or prompt.since(first).tolist() != ids:
        first = max(0, len(prompt) - 2 * len(ids) - 64) if previous else 0
        text, offsets = chat.spelled(prompt.since(first).tolist())
        said = [previous, *new] if previous else new
        parts = _searched(text, [(KIND_OF[x.role], x.content) for x in said])
        start = _end_of(previous, text, parts, writer)
    own = [part for part in parts if part.kind != "reply" and part.start >= start]
    return first + bisect_left([x for x, _ in offsets], start), segments_of(own, offsets, first)


def _marked(message: Message) -> Message:
    content = message.content
    for part in trimmed("", content, 0, len(content)):
        inner = _OPENINGS[KIND_OF[message.role]] + content[part.start : part.stop] + _CLOSING
        return message.but(content=content[: part.start] + inner + content[part.stop :])
    return message


def _unmarked(text: str) -> tuple[str, list[Part]]:
    kinds, parts = {mark: kind for kind, mark in _OPENINGS.items()}, list[Part]()
    for found in _MARKED.finditer(text):
        start = found.start() - 2 * len(parts)
        parts.append(Part(kinds[found[1]], start, start + len(found[2])))
    return _MARKED.sub(r"\2", text), parts


def _end_of(previous: Message | None, text: str, parts: list[Part], writer: Writer) -> int:
    """Where the previous reply ends, as far as it stands before the new messages."""
    if previous is None:
        return 0
    # The opening's system message may stand before the reply, or be moved behind it.
    stop = next((x.start for x in parts if x.kind in ("user", "result")), len(text))
    ends = [part.stop for part in parts if part.kind == "reply" and part.stop <= stop]
    if previous.calls or not ends:
        written = writer.write(previous)
        texts = [written.text[x.start : x.stop] for x in written.parts if x.kind != "reply"]
        ends += [at + len(x) for x in texts if (at := text.rfind(x, 0, stop)) >= 0]
    closing = text.rfind(writer.ending, 0, stop) if writer.ending else -1
    return max(ends, default=closing if closing >= 0 else stop)


def _last_pieces(chat: Chat, text: str, start: int) -> tuple[str, int]:
    """The shortest end of the text that reaches back to `start` and can be tokenised alone."""
    cut = 0
    for piece in chat.turns(text):
        if cut + len(piece) > start:
            break
        cut += len(piece)
    return text[cut:], cut


def _searched(text: str, wanted: list[tuple[str, str]]) -> list[Part]:
    """Find these (kind, text) pairs in a text, from the last to the first, and skip any missing."""
    parts, stop = list[Part](), len(text)
    for kind, given in reversed(wanted):
        if given.strip() and (at := text.rfind(given.strip(), 0, stop)) >= 0:
            parts.insert(0, Part(kind, at, at + len(given.strip())))
            stop = at
    return parts
