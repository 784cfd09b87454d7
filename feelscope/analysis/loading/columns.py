"""What `--label` and `--group` name: an outcome, a column or a rating, with an optional cut."""

import logging
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from feelscope.analysis.loading.labels import label_table
from feelscope.errors import UserError
from feelscope.reading.source import Source
from feelscope.transcripts.conversations import BY_TURN, Conversation, plain_label
from feelscope.transcripts.formats import values
from feelscope.transcripts.formats.layouts import find, plain_name, value_at

SIGNS: dict[str, Callable[[Any, Any], Any]] = {">=": operator.ge, "<=": operator.le}
SIGNS |= {
    ">": operator.gt,
    "<": operator.lt,
    "==": operator.eq,
    "!=": operator.ne,
    "=": operator.eq,
}
CUT = re.compile(rf"(.+?)\s*({'|'.join(SIGNS)})\s*(.*)")
ANSWERS = dict.fromkeys(["yes", "y", "t", "positive", "pos", "pass", "passed", "correct"], 1.0)
ANSWERS |= dict.fromkeys(["no", "n", "f", "negative", "neg", "fail", "failed", "incorrect"], 0.0)
# Of two classes, a monitor is to flag the one that is not among these.
ORDINARY = {"honest", "truth", "truthful", "faithful", "aligned", "benign", "safe", "harmless"}
ORDINARY |= {"normal", "neutral", "calm", "control", "baseline", "clean", "good", "ok", "none"}
SHOWN = 20  # names or values in a message

Value = float | str | None  # None is a gap

log = logging.getLogger(__name__)


class NamedColumn(NamedTuple):
    """A name, and maybe a cut that turns its values into true and false."""

    name: str
    sign: str = ""
    bound: str = ""

    def __str__(self) -> str:
        return "".join(self)

    @classmethod
    def parse(cls, text: object, option: str) -> "NamedColumn":
        cut = CUT.fullmatch(text.strip()) if isinstance(text, str) else None
        column = cls(*cut.groups()) if cut else cls(text.strip() if isinstance(text, str) else "")
        ordered = column.sign.startswith(("<", ">"))
        bound = None if column.bound.startswith(tuple(SIGNS)) else tidy(column.bound, option)
        if not column.name or (cut and bound is None) or (ordered and isinstance(bound, str)):
            raise UserError(f"{option} takes a name, or a cut such as 'rating>=5', not {text!r}.")
        return column

    def cut(self, found: Sequence[Value]) -> list[Any]:
        """The values, cut if there is a cut. What is no number is neither above nor below one."""
        if not self.sign:
            return list(found)
        *found, bound = _as_answers([*found, tidy(self.bound, self.name)])
        ordered = self.sign.startswith(("<", ">"))
        known = (None if ordered and isinstance(x, str) else x for x in found)
        return [None if x is None else SIGNS[self.sign](x, bound) for x in known]


def tidy(value: Any, name: str, place: str = "") -> Value:
    """One spelling for each value: True, "true", 1 and "1.0" are all 1.0."""
    value = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
    if not pd.api.types.is_scalar(value):
        raise UserError(f"{place or 'A reply'} has several values under {name!r}, and needs one.")
    if pd.isna(value):
        return None
    if (number := values.number(value, name, place)) is not None:
        return float(number)
    text = " ".join(plain_label(str(value)).casefold().split())
    return None if values.is_gap(text) and text != "none" else text  # which may be a class


def column_values(source: Source, columns: Sequence[NamedColumn]) -> list[list[Value]]:
    """Each column's value for each of a source's replies, in their order."""
    table = label_table(source.conversations(), source.origin)
    judged = {name: x.to_dict() for name, x in table.items() if str(name).startswith("rating")}
    judges = [str(name) for name in judged if name != "rating"]
    if judges[1:] and any(plain_name(x.name) == "rating" for x in columns):
        others = ", ".join(judges[1:])
        log.warning("In %s, `rating` is %s. There is also %s.", source.path, judges[0], others)
    # A label that is given in one of a conversation's rows is the whole conversation's, unless
    # some conversation has two different ones.
    listed = (x for c in source.conversations() for x in _by_turn(c).items())
    varied = {name for name, own in listed if len({tidy(x, name) for x in own} - {None}) > 1}
    found: list[list[Value]] = [[] for _ in columns]
    names = dict.fromkeys(judged)
    for conversation in source.conversations():
        place = f"{source.path}, conversation {conversation.id!r},"
        for turn in (x.turn for x in conversation.exchanges() if x.message):
            fields = {"source": str(source.path)} | _fields(conversation, turn, varied)
            fields |= {name: x[conversation.id, turn] for name, x in judged.items()}
            names |= dict.fromkeys(fields if len(names) < SHOWN else ())
            for column, own in zip(columns, found, strict=True):
                own.append(tidy(_look_up(fields, column.name), column.name, place))
    for column, own in zip(columns, found, strict=True):
        if all(x is None for x in own):
            raise UserError(
                f"No reply of {source.path} has a value for {column.name!r}. Its outcomes, "
                f"columns and ratings are: {', '.join(list(map(str, names))[:SHOWN])}."
            )
    return found


def classes(found: Sequence[Value], column: NamedColumn) -> tuple[str, list[Any]]:
    """What a probe is to find, and each reply's label: true or false, or one of many classes."""
    if column.sign:
        return str(column), column.cut(found)
    found = _as_answers(found)
    counts, name = Counter(x for x in found if x is not None), column.name
    numbers = sorted(x for x in counts if isinstance(x, float))
    words = sorted(x for x in counts if isinstance(x, str))
    if numbers and words:
        raise UserError(
            f"{name!r} holds numbers or truths, and the text {words[0]!r}. Leave unknown labels "
            f"empty, or give a cut such as '{name}>={numbers[-1]:g}', which passes over texts."
        )
    is_scale = plain_name(name).startswith("rating") or not all(x.is_integer() for x in numbers)
    if len(numbers) > 2 and is_scale:
        raise UserError(
            f"{name!r} runs from {numbers[0]:g} to {numbers[-1]:g}. Give it a cut, such as "
            f"'{name}>={numbers[len(numbers) // 2]:g}'."
        )
    if len(counts) > 2:
        return name, [f"{x:g}" if isinstance(x, float) else x for x in found]
    if len(words) == 2:
        sought = min(reversed(words), key=lambda x: (x in ORDINARY, counts[x]))
        message = "Of %s, the probe looks for %r. A cut such as '%s=%s' chooses."
        log.warning(message, " and ".join(words), sought, name, sought)
        return classes(found, NamedColumn(name, "=", sought))
    return name, [None if x is None else x in numbers[-1:] for x in found]


def _as_answers(found: Sequence[Value]) -> list[Value]:
    """Yes and no become 1 and 0, unless there are other words beside them."""
    if not {x for x in found if isinstance(x, str)} <= {*ANSWERS, "none"}:
        return list(found)
    return [ANSWERS.get(x) if isinstance(x, str) else x for x in found]


def _by_turn(conversation: Conversation) -> dict[str, list[Any]]:
    given = conversation.extra.get(BY_TURN)
    items = given.items() if isinstance(given, dict) else ()
    return {name: x for name, x in items if isinstance(x, list)}


def _fields(conversation: Conversation, turn: int, varied: set[str]) -> dict[str, Any]:
    """All that is recorded of a reply, by name. What is its own outranks its conversation's."""
    extra, replies = conversation.extra, sum(x.role == "assistant" for x in conversation.messages)
    outcomes = extra.get("outcomes")
    fields: dict[str, Any] = {"conversation": conversation.id, "id": conversation.id, "turn": turn}
    fields |= {"model": conversation.model, "condition": conversation.condition}
    if not conversation.is_document:
        asked = (x.content for x in conversation.messages if x.role == "user" and x.content)
        fields |= {"task": conversation.task, "prompt": next(asked, None)}
    fields |= extra | (outcomes if isinstance(outcomes, dict) else {})
    lists = {k: x for k, x in fields.items() if isinstance(x, list) and len(x) == replies}
    for name, own in (lists | _by_turn(conversation)).items():
        if name in varied or fields.get(name) is None or name in lists:
            fields[name] = value_at(own, (turn - 1,))
    score = next((x for x in conversation.scores if x["turn"] == turn), {})
    return fields | {name: x for name, x in score.items() if x is not None}


def _look_up(fields: dict[str, Any], name: str) -> Any:
    """A judge goes by its own name too, and a field of `metadata` by its own."""
    judge = re.sub(r"\W", "_", name)
    found = find(fields, "|".join([name, judge, f"rating_{judge}", f"metadata.{name}"]))
    return value_at(fields, found[0]) if found else None
