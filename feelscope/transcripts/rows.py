"""The rows of one conversation, in a table that has a message or a turn in each."""

import itertools
import re
from collections.abc import Iterable, Iterator

from feelscope.errors import UserError
from feelscope.transcripts.conversations import BY_TURN, plain_label
from feelscope.transcripts.entries import Fitted
from feelscope.transcripts.formats import values
from feelscope.transcripts.formats.layouts import PARTS, TEXTS, Layout, dotted, plain_name
from feelscope.transcripts.formats.lookalikes import BOOKKEEPING, command
from feelscope.transcripts.formats.openai import role_named
from feelscope.transcripts.records import MAX_MESSAGES, LeftOut, Record

ROWS = {"role", "conversation", "turn"}  # the parts of a record that is only a row
LONGEST_LABEL = 80  # characters
NAMES_NO_CONVERSATION = re.compile(r"(turn|step|parent|request).*|.*(time|date|created|_at).*")


def grouped(entries: Iterable[Fitted]) -> Iterator[list[Fitted]]:
    """Each conversation's entries. One that is whole by itself does not wait for the next."""
    rows: list[Fitted] = []
    for entry in entries:
        if not _continues(rows[-1] if rows else None, entry) and rows:
            yield rows
            rows = []
        rows.append(entry)
        if not entry.parts.keys() & {*ROWS, "prompt"} or len(rows) > MAX_MESSAGES:
            yield rows
            rows = []
    if rows:
        yield rows


def _continues(last: Fitted | None, entry: Fitted) -> bool:
    if "prompt" in entry.parts and not values.is_gap(previous := entry.get("previous")):
        if not last or last.get("response") != previous:
            raise UserError(
                f"{entry.place}: it follows the response {previous!r}, which is not in the record "
                "before it. Put each chain's records together, in order and from its first."
            )
        return True
    if not last:
        return False
    if entry.parts.keys() & ROWS:
        before, own = (plain_label(x.get("conversation")) for x in (last, entry))
        blank = [x for x in (last, entry) if values.is_gap(x.get("conversation"))]
        if len(blank) == 1 and (blank[0].get("reply") or blank[0].get("role")):
            name = last.name("conversation") or entry.name("conversation")
            raise UserError(f"{blank[0].place}: {name!r} is blank. Fill it in on every row.")
        return bool(last.parts.keys() & ROWS) and before == own
    episode, prompt = entry.get("episode"), entry.get("prompt")
    same = not values.is_gap(episode) and episode == last.get("episode")
    bare = isinstance(prompt, str) and not entry.get("messages")
    if same and bare and prompt != last.get("prompt"):
        raise _ungrouped(entry, "may be the turns of one conversation", entry.name("episode"))
    return False


def _ungrouped(row: Fitted, problem: str, key: str) -> UserError:
    names = "+".join(filter(None, [row.name("conversation"), key]))
    return UserError(
        f"{row.place}: these rows {problem}. {command(f'conversation={names}')} would probably do. "
        f"If {key!r} says nothing about that, use --map skip={key}."
    )


def check_one(rows: list[Fitted], given: Layout) -> None:
    """Refuse rows that seem to be of several conversations, or to be samples of one prompt."""
    first = rows[0]
    keys = [x for x in first.record if x not in first.keys_of(*TEXTS, "turn", "skip")]
    if "conversation" in first.parts or rows[-1].get("previous"):
        keys = [x for x in keys if x in (first.name("model"), first.name("condition"))]
    for key in (x for x in keys if not NAMES_NO_CONVERSATION.fullmatch(plain_name(x))):
        found = [x.record.get(key) for x in rows]
        runs = sum(1 for _ in itertools.groupby(found))
        if not any(map(values.is_gap, found)) and 1 < runs <= len(rows) / 2:
            raise _ungrouped(first, "seem to be of several conversations", key)
    linked = rows[-1].get("previous") or "conversation" in given
    if "prompt" in first.parts and not linked and first.get("prompt") == rows[1].get("prompt"):
        raise UserError(
            f"{first.place}: the next row has the same prompt, so they may be samples and not "
            f"turns. {how_to_part(first)} If they are turns, name their `conversation` in --map."
        )


def how_to_part(row: Fitted) -> str:
    if "role" in row.parts:
        return f"{command('skip=' + row.name('turn'))} keeps the file's order."
    fields = [*row.parts.get("turn", ()), *row.parts.get("conversation", ())]
    return f"{command('skip=' + '+'.join(map(dotted, fields)))} reads each row alone."


def in_order(rows: list[Fitted]) -> list[Fitted]:
    """Order rows by turn. A message and its reply may share one, if they stand in order."""
    if not (name := rows[0].name("turn")):
        return rows
    roles = [role_named(x.get("role")) or "user" for x in rows]
    found = [values.number(x.get("turn"), name, x.place) for x in rows]
    turns = [-1 if x is None else x for x in found]
    asked = [x for x, role in zip(turns, roles, strict=True) if role == "user"]
    apart = asked if turns == sorted(turns) else turns
    if None in found[roles[0] == "system" :] or len(set(apart)) < len(apart):
        raise UserError(
            f"{rows[0].place}: each row of this conversation needs a number of its own under "
            f"{name!r}. {how_to_part(rows[0])}"
        )
    return [rows[n] for n in sorted(range(len(rows)), key=turns.__getitem__)]


def agreed(rows: list[Fitted], left_out: LeftOut) -> Fitted:
    """The first row, with only the labels and numbers that no two of the rows differ in."""
    first, numbers = rows[0], list(dict.fromkeys(x for row in rows for x in row.numbers))
    shared = {x: first.record.get(x) for x in first.keys_of(*TEXTS)}  # Labels may lie in these.
    for key in dict.fromkeys(key for x in rows for key in x.record):
        found = [x.record[key] for x in rows if not values.is_gap(x.record.get(key))]
        if not found:
            continue
        number = values.number(found[0], key, first.place)
        numeric = (key,) in numbers and number is not None
        if any(plain_label(x) != plain_label(found[0]) for x in found):
            why = "which differ inside a conversation, and so can only label its replies"
            left_out[f"numbers in {key!r}, {why}"] += numeric
        elif numeric or key == "model" or all(key in x.record for x in rows):
            shared[key] = found[0]
    return first._replace(record=shared, numbers=numbers)


def by_turn(rows: dict[int, Fitted]) -> Record:
    """The labels that differ between the rows of a conversation's replies, given by turn."""
    found = {}
    taken = {key for row in rows.values() for key in row.keys_of(*PARTS)}
    for key in dict.fromkeys(key for row in rows.values() for key in row.record):
        own = [rows[n].record.get(key) if n in rows else None for n in range(1, max(rows) + 1)]
        is_label = key not in taken and not BOOKKEEPING.fullmatch(plain_name(key))
        short = all(len(str(x)) <= LONGEST_LABEL and not isinstance(x, list | dict) for x in own)
        if is_label and short and len(set(map(plain_label, own))) > 1:
            found[key] = [None if x != x else x for x in own]
    return {BY_TURN: found} if found else {}
