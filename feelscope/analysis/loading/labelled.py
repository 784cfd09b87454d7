"""The replies that a probe learns from, each with its label and its group."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from feelscope.analysis.loading.columns import NamedColumn, Value, classes, column_values, tidy
from feelscope.directions.probing.examples import FEWEST_GROUPS, Context
from feelscope.errors import UserError
from feelscope.reading.source import Source
from feelscope.transcripts.conversations import Conversation, plain_label
from feelscope.transcripts.records import LeftOut

GivenColumn = str | Iterable[Any]  # a name with any cut, or the values themselves
FEW_OPENINGS = 10  # Fewer are conditions of one task, rather than tasks.


class ListedReply(NamedTuple):
    source: int  # its place in the list
    conversation: str
    turn: int
    plain: bool
    text: str
    context: Context | None
    mark: str  # Copies of a reply, in one context, share it. Ids, case and spacing do not count.
    question: str | None  # the user's first message
    task: str | None
    named: bool  # or else the task is the question with its system prompt
    start: str  # the mark of the reply to the question, which what-ifs of one rollout share


class Labelled:
    """`table` has a row for each distinct reply that has a label. `name` is what a probe is to
    find, and `held_out` is what a group is."""

    def __init__(
        self, sources: list[Source], label: GivenColumn, group: GivenColumn | None
    ) -> None:
        asked = {"label": label} | ({} if group is None else {"group": group})
        named = {k: NamedColumn.parse(x, f"--{k}") for k, x in asked.items() if isinstance(x, str)}
        found = {k: _listed(x, sources[0], f"`{k}s`") for k, x in asked.items() if k not in named}
        for source in sources if named else ():
            for key, own in zip(named, column_values(source, list(named.values())), strict=True):
                found[key] = found.get(key, []) + own
        table = pd.DataFrame(_reply_rows(sources), columns=ListedReply._fields)
        self.name, labels = classes(found["label"], named.get("label", NamedColumn("label")))
        table["label"], self.left_out = pd.Series(labels, dtype=object), LeftOut()
        if group is None:
            self.held_out, groups = _usual_groups(table[table.label.notna()])
        else:
            column = named.get("group", NamedColumn("group"))
            # Replies with no group might belong together, so they do.
            self.held_out, groups = str(column), pd.Series(map(str, column.cut(found["group"])))
        self.table = table.assign(group=groups)
        self.keep(table.label.notna(), "with no label")
        torn = self.table.groupby("mark").label.transform("nunique") > 1
        self.keep(~torn, "whose copies have other labels")
        self.keep(~self.table.mark.duplicated(), "that repeat another")

    def keep(self, kept: Iterable[bool], others: str) -> None:
        before, self.table = len(self.table), self.table.loc[list(kept)].reset_index(drop=True)
        self.left_out[others] += before - len(self.table)
        if self.table.empty:
            raise UserError(f"No reply is left to learn from, without those {others}.")

    def unseen_in(self, control: Source) -> dict[tuple[str, int], str]:
        """The group of each of a control's replies, but for those of conversations that the probe
        learns from, which would score too low."""
        bare = (x._replace(text="", context=None) for x in _reply_rows([control]))
        table = pd.DataFrame(bare, columns=ListedReply._fields).drop_duplicates("mark")
        seen = table.mark.isin(self.table.mark)
        if self.table.start.nunique() >= FEW_OPENINGS:
            seen |= table.start.isin(self.table.start)
        self.left_out["of the control whose conversations were trained on"] += int(seen.sum())
        if (new := table[~seen]).empty:
            raise UserError(f"The control {control.path} has no replies but those trained on.")
        groups = _usual_groups(new.assign(named=False, label=None))[1]
        return dict(zip(zip(new.conversation, new.turn, strict=True), groups, strict=True))


def _reply_rows(sources: list[Source]) -> Iterator[ListedReply]:
    for number, source in enumerate(sources):
        for conversation in source.conversations():
            yield from _replies(number, conversation)


def _replies(source: int, conversation: Conversation) -> Iterator[ListedReply]:
    hasher, turn = hashlib.sha256(repr(conversation.tools).encode()), 0
    named = plain_label(conversation.extra.get("task")) not in (None, "", "default")
    task = conversation.task if named or not conversation.is_document else None
    system = "".join(f"{x.content}\n" for x in conversation.messages if x.role == "system")
    question, start, prompt, earlier, length = None, "", "", dict[str, None](), 0
    for message in conversation.messages:
        text = message.written
        words = text.casefold().split()
        hasher.update(repr([message.role, words]).encode())
        if message.role == "user":
            question, prompt = question or " ".join(words) or None, text
        elif message.role == "assistant":
            turn, mark = turn + 1, hasher.hexdigest()
            start = start or (mark if question else "")
            if turn > conversation.given_turns:
                has_more = length > len(system + prompt)
                context = Context(system + prompt, " ".join(earlier) if has_more else "", length)
                reply = conversation.id, turn, message.plain, text, context, mark
                yield ListedReply(source, *reply, question, task, named, start or mark)
        earlier |= dict.fromkeys(words)
        length += len(text)


def _usual_groups(table: pd.DataFrame) -> tuple[str, pd.Series]:
    """Each reply's task, or else its conversation. An opening stands for a task with no name."""
    named, unnamed = table.task[table.named], table[~table.named]
    tasks = table.task.where(table.named & (named.nunique() > 1))
    for opening in (unnamed.question, unnamed.task):
        if _are_tasks(opening, unnamed.label):
            tasks = tasks.fillna(unnamed.task.groupby(opening).transform("first"))
    conversations = table.source.astype(str) + " " + table.conversation
    starts = table.start.groupby(conversations).transform("last")
    if _are_tasks(starts, table.label):
        conversations = conversations.groupby(starts).transform("first")
    return "task" if tasks.notna().any() else "conversation", tasks.fillna(conversations)


def _are_tasks(openings: pd.Series, labels: pd.Series) -> bool:
    """Whether to hold out each of these. A few will do if they alone decide the label."""
    each = labels.groupby(openings)
    decide = each.nunique().max() == 1 and each.first().value_counts().min() >= FEWEST_GROUPS
    return each.ngroups >= FEW_OPENINGS or bool(decide)


def _listed(given: Any, source: Source, what: str) -> list[Value]:
    """A value for each reply, from one for each reply or one for each conversation."""
    if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
        raise UserError(f"{what} must be a column's name or a list, not {type(given).__name__}.")
    found = [tidy(x, what.strip("`")) for x in given]
    counts = [sum(bool(x.message) for x in c.exchanges()) for c in source.conversations()]
    if len(found) == len(counts):
        return [x for x, count in zip(found, counts, strict=True) for _ in range(count)]
    if len(found) != sum(counts):
        raise UserError(
            f"{what} has {len(found):,} values. It needs one for each of the {len(counts):,} "
            f"inputs, or of their {sum(counts):,} replies."
        )
    if source.reordered:
        raise UserError(
            f"The rows of a conversation are not in the order of its turns, so {what} would meet "
            "the wrong replies. Sort the rows by turn, or give a column's name."
        )
    return found
