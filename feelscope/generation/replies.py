"""From a conversation to a back end's request, and from its reply back."""

from typing import Any

from feelscope.generation.base import Reply
from feelscope.transcripts.conversations import Conversation
from feelscope.transcripts.messages import Call, Message
from feelscope.transcripts.sampled import Sampled, chained
from feelscope.transcripts.thoughts import read_reply, without_label


def history_of(conversation: Conversation) -> list[dict[str, Any]]:
    """The messages that its next reply is to follow, as the model is to see them."""
    *_, unanswered = conversation.exchanges()
    return [message.to_record() for message in unanswered.history]


def add_reply(conversation: Conversation, reply: Reply, model: str) -> Sampled:
    """Append the reply as a message, and keep the ids that it was sampled with."""
    messages, message = conversation.messages, without_label(as_message(reply), model)
    # A local model gives its calls no ids. These are the ones that reading would give them.
    numbered = enumerate(message.calls, 1 + sum(len(x.calls) for x in messages))
    calls = tuple(x._replace(id=x.id or f"call{n:05}") for n, x in numbered)
    messages.append(message.but(calls=calls))
    turn = sum(x.role == "assistant" for x in messages)
    stopped = reply.stopped._asdict() if reply.stopped else None
    sampled = Sampled(reply.prompt_ids, reply.reply_ids, reply.cut, reply.provider, stopped=stopped)
    # Whole prompts would take memory by the square of the turns.
    conversation.sampled.update(chained(conversation.sampled | {turn: sampled}))
    return conversation.sampled[turn]


def as_message(reply: Reply) -> Message:
    """A reply as a message. Parts that were split are read again, as they will be from disk."""
    text = reply.text if reply.said is None else reply.said
    message = read_reply(
        text.strip() if reply.thought else text, reply.thought, opened=reply.opened
    )
    calls = message.calls + tuple(Call(*call) for call in reply.calls)
    return message.but(calls=() if reply.stopped else calls)
