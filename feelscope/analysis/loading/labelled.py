"""The replies that a probe learns from, each with its label and its group."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from feelscope.analysis.loading.columns import NamedColumn, Value, classes, column_values, tidy
from feelscope.errors import UserError
from feelscope.reading.source import Source
from feelscope.transcripts.conversations import Conversation, plain_label
from feelscope.transcripts.records import LeftOut

GivenColumn = str | Iterable[Any]  # a name with any cut, or the values themselves
COLUMNS = ["source", "conversation", "turn", "plain", "text", "prompt", "mark", "task", "named"]
FEW_OPENINGS = 10  # Fewer are conditions of one task, rather than tasks.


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
        table = reply_table(sources)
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


def reply_table(sources: list[Source]) -> pd.DataFrame:
    """A row for each reply. `source` is its source's place in the list."""
    rows = (
        (number, *row)
        for number, source in enumerate(sources)
        for conversation in source.conversations()
        for row in _replies(conversation)
    )
    return pd.DataFrame(rows, columns=COLUMNS)


def _replies(conversation: Conversation) -> Iterator[tuple[Any, ...]]:
    """Copies of a reply, in one context, share a mark. Ids, case and spacing do not count."""
    hasher, turn, prompt = hashlib.sha256(repr(conversation.tools).encode()), 0, ""
    named = plain_label(conversation.extra.get("task")) not in (None, "", "default")
    task = conversation.task if named or not conversation.is_document else None
    system = "".join(f"{x.content}\n" for x in conversation.messages if x.role == "system")
    for message in conversation.messages:
        text = message.written
        hasher.update(repr([message.role, text.casefold().split()]).encode())
        prompt = text if message.role == "user" else prompt
        if message.role == "assistant" and (turn := turn + 1) > conversation.given_turns:
            said = message.plain, text, system + prompt, hasher.hexdigest()
            yield conversation.id, turn, *said, task, named


def _usual_groups(table: pd.DataFrame) -> tuple[str, pd.Series]:
    """Each reply's task, or else its conversation. An opening stands for a task with no name."""
    named, unnamed = table.task[table.named], table.task[~table.named]
    tasks = table.task.where(table.named & (named.nunique() > 1))
    if unnamed.nunique() >= FEW_OPENINGS:
        tasks = tasks.fillna(unnamed)
    conversations = table.source.astype(str) + " " + table.conversation
    return "task" if tasks.notna().any() else "conversation", tasks.fillna(conversations)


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
    return found
