"""Rubrics: what a judge is told, and what it is shown of a conversation."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from feelscope.errors import UserError, naming
from feelscope.experiment.validation import Words, read_table
from feelscope.files import digest, read_text, read_toml
from feelscope.generation.base import encodable
from feelscope.resources import DATA, shipped_or_file
from feelscope.transcripts.conversations import Conversation
from feelscope.transcripts.messages import Message

DEFAULT_RUBRIC = "frustration"
REPLY, THOUGHT = "reply", "thought"  # what a rubric can rate

_SHIPPED = DATA / "rubrics"
_Role = Literal["system", "user", "assistant", "tool"]
_KEYS = {"prompt": Words, "context": list[_Role], "rates": Literal[REPLY, THOUGHT]}
_ANSWER_FORMAT = """

The text to rate is in <response> tags. End with your verdict in exactly this form:
<result>{"evidence": "<a short, exact quote>", "reasoning": "<why>", "rating": <whole number from \
0 to 10>}</result>"""


@dataclass(frozen=True)
class Rubric:
    name: str
    prompt: str
    context: tuple[str, ...]  # the roles whose earlier messages the judge also sees
    source: str  # a shipped rubric's name, or a file's full path
    rates: str = REPLY

    @property
    def rates_frustration(self) -> bool:
        """Whether this is the post's rubric. Its text decides, since any file can take its name."""
        alone = self.rates == REPLY and not self.context
        return alone and self.prompt == load_rubric(DEFAULT_RUBRIC).prompt


def load_rubric(source: str | Path) -> Rubric:
    """A shipped rubric by name, a TOML file, or a text file that holds just the prompt."""
    path = shipped_or_file(source, _SHIPPED, "rubric")
    table = read_toml(path) if path.suffix.lower() == ".toml" else {"prompt": read_text(path)}
    with naming(path):
        values = read_table(table, _KEYS, "", path.parent, required=["prompt"])
    prompt = values["prompt"]
    # Without the format, every verdict would be paid for and none would parse.
    if "<result>" in prompt and '"rating"' not in prompt:
        raise UserError(
            f'{path}: the verdict in <result> must be JSON with a "rating". '
            "Say so in the prompt, or leave the format out and it will be added."
        )
    prompt = prompt.strip() + ("" if "<result>" in prompt else _ANSWER_FORMAT)
    roles = tuple(role for role in get_args(_Role) if role in values.get("context", ()))
    place = path.stem if path.parent == _SHIPPED else str(path.absolute())
    return Rubric(path.stem, prompt, roles, place, values.get("rates", REPLY))


@dataclass(frozen=True)
class Question:
    """One reply, as it is put to a judge."""

    conversation: str
    turn: int
    reply: str  # the text that is rated: what was said, or the thought
    message: str  # all that the judge is shown

    @property
    def key(self) -> str:
        """A hash of the reply's place and text, so that a changed reply is rated afresh."""
        return digest([self.conversation, self.turn, self.message])


def questions(
    conversation: Conversation, context: Collection[str], rates: str = REPLY, blanks: bool = False
) -> Iterator[Question]:
    """Yield a question for each reply that has the part `rates`, or with `blanks` for all.

    Before it are shown the earlier messages whose role is in `context`, without their thoughts.
    A stopped reply gets no question, since its rating would pass for that of a whole one.
    """
    shown: list[str] = []
    done, stopped = 0, conversation.stopped
    for exchange in conversation.exchanges():
        shown += [part for earlier in exchange.since(done) for part in _shown(earlier, context)]
        done = exchange.start
        if exchange.message is None or exchange.turn in stopped:
            continue
        text = exchange.message.content if rates == REPLY else exchange.message.thought
        if text.strip() or blanks:
            message = encodable("\n".join([*shown, _tagged("response", text)]))
            yield Question(conversation.id, exchange.turn, text, message)


def _shown(message: Message, context: Collection[str]) -> Iterator[str]:
    if message.role in context and (message.content or not (message.thought or message.calls)):
        yield _tagged(message.role, message.content)
    if "tool" in context:  # A result means little without its call.
        yield from (_tagged("call", f"{x.name}({x.arguments})") for x in message.calls)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>{text}</{tag}>"
