"""Records in any layout, rearranged into ours."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from feelscope.errors import UserError
from feelscope.transcripts.entries import Fitted, Fitter, check_prompt
from feelscope.transcripts.formats import rendered, values
from feelscope.transcripts.formats.layouts import LABELS, TEXTS, Layout, value_at
from feelscope.transcripts.formats.lookalikes import (
    Doubt,
    command,
    is_rated,
    outcome_fields,
    refusal,
    unread_in_message,
)
from feelscope.transcripts.formats.messages import content_of, role_of
from feelscope.transcripts.records import LeftOut, Record, Records, shaped_as
from feelscope.transcripts.rows import agreed, by_turn, check_one, grouped, how_to_part, in_order

TRIED_FOR_ECHOES = 9  # a file's first conversations
NO_QUESTIONS = ("", "total", "totals", "sum", "mean", "average")  # in a table's row with no reply
NAMED = {"name", "function"}  # a tool's definition has one of these keys
GREETED = "the prompts of greetings, which are read as replies to a blank message"


class Arranger:
    """Arranges one file's records as conversations. `cells` says that all values are text."""

    def __init__(self, left_out: LeftOut, given: Layout | None = None, cells: bool = False) -> None:
        self.left_out, self.given, self.cells = left_out, given or {}, cells
        self.reordered = False  # whether any conversation's rows had to be sorted by turn
        self._numeric: set[str] = set()
        self._wordy = Counter[str]()
        self._echoes = False  # whether the file's replies begin with their prompts

    def arrange(self, records: Iterable[tuple[str, Record]]) -> Records:
        fitter = Fitter(self.given, self.left_out)
        groups, head = grouped(fitter.entries(records)), list[list[Fitted]]()
        try:
            for rows in groups:
                head.append(rows)
                if len(head) == TRIED_FOR_ECHOES or "prompt" not in rows[0].parts:
                    break
            self._echoes = sum(_echoes(x[0]) for x in head) > len(head) / 2
            for rows in itertools.chain(head, groups):
                if rows[1:] or "role" in rows[0].parts:
                    yield from self._joined(rows)
                else:
                    yield from (self._document if "text" in rows[0].parts else self._sampled)(*rows)
        except UserError as error:
            if fitter.began:
                raise Doubt(str(error)) from error
            raise
        for name in sorted(self._numeric):
            self.left_out[f"values of {name!r} that are no number"] += self._wordy[name]

    def _document(self, entry: Fitted) -> Records:
        unread = entry.count_unread([entry.get("text")], self.left_out)
        if unread and "text" not in self.given:
            why = f"the record may be no plain text, as it has {unread[0]!r}"
            raise refusal(entry.record, entry.place, why)
        text, record = entry.get("text"), self._labelled(entry)
        advice = f"{command('text=' + entry.name('text'))} reads it as a plain text."
        chat = [] if "text" in self.given else _chat(text, entry.place, advice)
        is_chat = "assistant" in map(role_of, chat)
        record |= _ratings([(entry, chat if is_chat else [{"role": "assistant"}])])
        if is_chat:
            yield from self._conversation(entry, record, chat)
        else:
            yield entry.place, record | {"text": text}

    def _sampled(self, entry: Fitted) -> Records:
        """A conversation for each of the record's replies."""
        replies = entry.replies
        if self.cells and not any(replies) and str(entry.get("prompt")).lower() in NO_QUESTIONS:
            self.left_out["rows of units or totals"] += 1
            return
        for number, reply in enumerate(replies, 1):
            messages = self._messages(entry, reply)
            sample = _sample(entry, replies, number - 1)
            record = self._labelled(sample) | _ratings([(sample, messages)])
            if len(replies) > 1 and record.get("id") is not None:
                record["id"] = f"{record['id']}/{number}"
            yield from self._conversation(entry, record, messages)

    def _joined(self, rows: list[Fitted]) -> Records:
        """One conversation, from rows that each hold a message or a turn."""
        check_one(rows, self.given)
        messages, rated, replying = list[Any](), [], dict[int, Fitted]()
        for row, given in zip(in_order(rows), rows, strict=True):
            self.reordered |= row is not given
            if "role" in row.parts:
                messages = [*messages, self._message(row)]
            else:
                reply = row.get("reply") if row.replies[1:] else row.replies[0]
                messages = _with_turn(messages, self._messages(row, reply), row)
            rated += [(row, messages)] * ("rating" in row.parts)
            if role_of(value_at(messages, (-1,))) == "assistant":
                replying[sum(role_of(x) == "assistant" for x in messages)] = row
        record = self._labelled(agreed(rows, self.left_out)) | by_turn(replying)
        yield from self._conversation(rows[0], record | _ratings(rated), messages)

    def _message(self, row: Fitted) -> Record:
        taken = row.keys_of("role", "content", "conversation", "skip")
        message = {key: x for key, x in row.record.items() if key not in taken}
        if self.cells and "tool_calls" in message:
            message["tool_calls"] = values.decoded(message["tool_calls"])
        names = {"role": "role", "content": "content", "thought": "reasoning_content"}
        return message | {name: row.get(x) for x, name in names.items() if x in row.parts}

    def _messages(self, entry: Fitted, reply: Any) -> list[Any]:
        earlier = values.decoded(entry.get("messages") or None)
        if not isinstance(earlier, list | None):
            raise UserError(
                f'{entry.place}: "{entry.name("messages")}" must be a list of messages.'
            )
        with shaped_as("a conversation", entry.place):
            prompt, replies = self._exchange(entry, reply)
            if replies and (thought := entry.get("thought")):
                replies[0] = replies[0] | {"reasoning_content": thought}
            history = values.as_messages(earlier, "user", self.left_out)
        messages = _merged(history, _merged(prompt, replies))
        if (system := entry.get("system")) and not _has_system(messages, system, entry):
            messages = [{"role": "system", "content": system}, *messages]
        read = [*map(content_of, messages), entry.get("thought")]
        if entry.count_unread(read, self.left_out) and "prompt" not in self.given:
            check_prompt(entry, read)
        return messages

    def _exchange(self, entry: Fitted, reply: Any) -> tuple[list[Any], list[Any]]:
        """The prompt's messages and the reply's, with no template around them and no echo."""
        prompt = entry.get("prompt")
        text = prompt.strip() if isinstance(prompt, str) else ""
        found = rendered.unrendered(prompt) if text else None
        if not found and rendered.OTHER_PROMPT.match(text) and "prompt" not in self.given:
            bare = {key: x for key, x in entry.record.items() if x is not prompt}
            why = f"{entry.name('prompt')!r} is already in a chat template that is unknown"
            raise refusal(bare, entry.place, why)
        asked, begun = found or (values.as_messages(prompt, "user", self.left_out), "")
        if isinstance(reply, str):
            if text and (found or self._echoes) and reply.lstrip().startswith(text):
                reply = reply.lstrip().removeprefix(text)
                reply = reply if begun.strip() else reply.lstrip()
                begun = begun.rstrip()
            elif chat := _chat(reply, entry.place, "Save only what the model wrote."):
                last = str(content_of(value_at(asked, (-1,)))).strip()
                if last in reply or reply.lstrip().startswith("<"):  # or it made up a dialogue
                    return [] if "user" in map(role_of, chat) else asked, chat
            reply = begun + reply
        return asked, values.as_messages(reply, "assistant", self.left_out)

    def _labelled(self, entry: Fitted) -> Record:
        """The entry's record with its labels, and without its texts."""
        gone = ["id", "system", *entry.keys_of(*TEXTS, "skip")]
        record = {key: x for key, x in entry.record.items() if key not in gone}
        for part in filter(entry.parts.__contains__, LABELS):
            value = entry.get(part)
            record[part] = ((value or "").strip() or None) if self.cells else value
        if not values.is_gap(conversation := entry.get("conversation")):
            record["id"] = str(conversation).replace("\n", "/")
        if str(entry.record.get("task") or "").strip() not in ("", str(record.get("task"))):
            record["task_group"] = entry.record["task"]
        for key in record.keys() & {"outcomes", "scores", "tools"} if self.cells else ():
            record[key] = values.decoded(record[key]) or None
        if isinstance(tools := record.get("tools"), list):
            record["tools"] = [x for x in tools if not _is_built_in(x)]
            self.left_out["the provider's own tools"] += len(tools) - len(record["tools"])
            if any(isinstance(x, dict) and not x.keys() & NAMED for x in record["tools"]):
                raise UserError(
                    f"{entry.place}: a tool's definition has no name. Write it in OpenAI's form. "
                    f"{command('skip=' + entry.name('tools'))} reads the rest without the tools."
                )
        ours = entry.name("messages") == "messages" or is_rated(record)
        if record.get("scores") and not ours:
            record["other_scores"] = record.pop("scores")
        given, found = record.get("outcomes") or {}, dict(self._outcomes(entry))
        if not isinstance(given, dict):
            self.left_out["outcomes that have no names"] += 1
            return record
        wordy = sum(isinstance(x, str | list | dict) for x in given.values())
        self.left_out["outcomes that are no number"] += wordy
        return record | {"outcomes": found | given} if found else record

    def _outcomes(self, entry: Fitted) -> Iterator[tuple[str, float]]:
        for field in entry.numbers:
            name, value = str(field[-1]), value_at(entry.record, field)
            if (number := values.number(value, name, entry.place, cell=self.cells)) is not None:
                self._numeric.add(name)
                yield name, number
            elif not values.is_gap(value):
                self._wordy[name] += 1
                if name.startswith("reward") and not isinstance(value, dict):
                    self._numeric.add(name)

    def _conversation(self, entry: Fitted, record: Record, messages: list[Any]) -> Records:
        """The messages as the model saw them, and as a template can take them."""
        seen = [x for x in messages if not _is_users_call(x)]
        self.left_out["the user's own tool calls and their results"] += len(messages) - len(seen)
        seen = seen if record.get("sampled") else list(map(_without_end, seen))
        for key in (key for message in messages for key in unread_in_message(message)):
            self.left_out[f"the field {key!r} of messages"] += 1
        roles = [role_of(x) for x in seen]
        first = next((n for n, role in enumerate(roles) if role != "system"), 0)
        if "user" in roles and roles[first] == "assistant":
            self.left_out[GREETED] += 1
            seen.insert(first, {"role": "user", "content": ""})
        if "user" in roles or None in roles or entry.name("messages") == "messages":
            yield entry.place, record | {"messages": seen}  # the parser names any fault
        else:
            self.left_out["conversations that have no user's message"] += 1


def _echoes(entry: Fitted) -> bool:
    """Whether a reply repeats its prompt. A prompt of a word or two may match by chance."""
    prompt, reply = entry.get("prompt"), entry.replies[0]
    said = str(content_of(reply) or reply).lstrip()
    return isinstance(prompt, str) and len(prompt) > 9 and said.startswith(prompt.strip())


def _chat(text: Any, place: str, advice: str) -> list[Record]:
    """The messages of a text that is a whole rendered conversation."""
    if not isinstance(text, str):
        return []
    if rendered.OTHER_CHAT.match(text):
        raise Doubt(f"{place}: a text is a chat in a template that is unknown. {advice}")
    return (rendered.unrendered(text, whole=True) or ([], ""))[0]


def _without_end(message: Any) -> Any:
    said = content_of(message)
    if isinstance(said, str) and said.rstrip().endswith(">") and role_of(message) == "assistant":
        return message | {"content": rendered.END.sub("", said)}
    return message


def _sample(entry: Fitted, replies: list[Any], index: int) -> Fitted:
    """The entry with one sample's numbers, which stand in lists beside the replies or in each."""
    reply = replies[index]
    if reply is entry.get("reply"):
        return entry
    own = dict(reply) if isinstance(reply, dict) and "role" not in reply else {}
    rating = entry.parts.get("rating", [])
    inner = outcome_fields(own, rating)
    for field in entry.numbers + rating:
        value = value_at(entry.record, field)
        value = values.decoded(value) if replies[1:] else value
        if isinstance(value, list) and len(value) == len(replies):
            own[str(field[-1])] = value[index]
    numbers = list(dict.fromkeys(entry.numbers + inner))
    named = {key: x for key, x in own.items() if (key,) in numbers + rating}
    own = {k: x for k, x in named.items() if values.number(x, k, entry.place) is not None}
    return entry._replace(record=entry.record | own, numbers=numbers)


def _merged(before: list[Any], after: list[Any], new: int = 0) -> list[Any]:
    """What follows may begin with all that came before, or with its last turn. That is kept once.
    At least the last `new` messages are no repeats."""
    if not before or not after:
        return before + after
    if role_of(after[0]) == "system":
        before = before if role_of(before[0]) == "system" else [after[0], *before]
        after = after[_gists(before[:1]) == _gists(after[:1]) :]
    for shared in (len(before), len(before) - 1, 2, 1):
        fits = 0 < shared <= min(len(before), len(after) - new) and (
            shared > 1 or role_of(after[0]) == "user"
        )
        if fits and _gists(before[-shared:]) == _gists(after[:shared]):
            return before[:-shared] + after
    return before + after


def _gists(messages: list[Any]) -> list[tuple[str | None, str]]:
    return [(role_of(x), str(content_of(x)).strip()) for x in messages]


def _with_turn(before: list[Any], turn: list[Any], row: Fitted) -> list[Any]:
    merged = _merged(before, turn, new=1)
    asked = [sum(role_of(x) == "user" for x in each) for each in (before, turn, merged)]
    if before and asked[1] > 1 and asked[2] > asked[1] and not row.get("previous"):
        problem = "this turn has another history than the rows before it"
        raise UserError(f"{row.place}: {problem}. {how_to_part(row)}")
    return merged


def _has_system(messages: list[Any], system: Any, entry: Fitted) -> bool:
    """Whether the messages hold the system prompt, which Gemma puts in the user's message."""
    first = value_at(messages, (0,))
    may = role_of(first) == "system" or "prompt" in entry.parts
    return may and f"{content_of(first)}\n\n".startswith(f"{system}\n\n")


def _ratings(rated: list[tuple[Fitted, list[Any]]]) -> Record:
    """Each entry's rating is of the reply that ends the messages beside it."""
    scores = [
        {"turn": sum(role_of(x) == "assistant" for x in said), "rating": entry.get("rating")}
        for entry, said in rated
        if not values.is_gap(entry.get("rating")) and role_of(value_at(said, (-1,))) == "assistant"
    ]
    return {"scores": scores} if scores else {}


def _is_built_in(tool: Any) -> bool:
    """Whether a tool is the provider's, such as a web search, with no definition to show."""
    return isinstance(tool, dict) and "type" in tool and not tool.keys() & NAMED


def _is_users_call(message: Any) -> bool:
    """Whether a message is a call by tau2's simulated user, which the agent is not shown."""
    paths = ("requestor",), ("tool_calls", 0, "requestor")
    return any(value_at(message, path) == "user" for path in paths)
