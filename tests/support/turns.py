"""Each turn's tokens and their kinds, from transformers alone, for transcripts with every part."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.reference import reference_model, reference_states
from support.tiny import HIDDEN, LAYERS

KIND_OF = {"system": "system", "user": "user", "tool": "result"}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


def result(text):
    return {"role": "tool", "content": text}


def reply(said="", thought=None, *folders):
    calls = [
        {"type": "function", "function": {"name": "run", "arguments": json.dumps({"in": x})}}
        for x in folders
    ]
    parts = {"reasoning_content": thought, "tool_calls": calls}
    return {"role": "assistant", "content": said} | {k: x for k, x in parts.items() if x}


# No text is part of another or of any markup, so the reference can find each by looking for it.
AGENT = {
    "id": "agent",
    "tools": TOOLS,
    "messages": [
        user(" Q1 try again 😭\n"),
        reply("", "T1 think harder", "north", "south"),
        result("R1 passed"),
        result("R2 wrong 😭"),
        reply("A2 the answer", "T2 ×\n\nhello"),
        user("Q3 not right"),
        reply("A3 hello"),
        user("Q4 puzzle"),
        reply("", None, "east"),
        result("R5 failed"),
        reply("", "T5 cut short"),
    ],
}
CHAT = {
    "id": "chat",
    "messages": [
        {"role": "system", "content": "S0 be calm"},
        user("Q1 number"),
        reply("A1 solution", "T1 please"),
        user("Q2 that was"),
        user("Q2b wrong"),
        reply("A2 again", "T2 think"),
        user("Q3 unanswered"),
    ],
}


class Expected(NamedTuple):
    conversation: str
    turn: int
    ids: list[int]
    prompt: int
    first: int  # the first token after the previous reply
    kinds: list[str]  # from that one on


def with_template(model, folder, template):
    shutil.copytree(model, folder)
    Path(folder, "chat_template.jinja").write_text(template)
    return str(folder)


def expected_turns(tokenizer, style, record):
    messages = [with_objects(message) for message in record["messages"]]
    stops = [n for n, x in enumerate(messages) if x["role"] == "assistant"]
    stops += [len(messages)] * (messages[-1]["role"] != "assistant")
    for turn, (start, stop) in enumerate(zip([-1, *stops], stops, strict=False), 1):
        message = messages[stop] if stop < len(messages) else None
        prompt = tokenizer.apply_chat_template(
            [style.as_history(x) if x["role"] == "assistant" else x for x in messages[:stop]],
            tools=record.get("tools"),
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=bool(message and message.get("reasoning_content")),
            chat_template=style.template.replace("strftime_now('%d %B %Y')", "'26 July 2024'"),
        )
        new = [(KIND_OF[x["role"]], x["content"].strip()) for x in messages[start + 1 : stop]]
        spans = [(kind, prompt.rindex(text), len(text)) for kind, text in new]
        ids, kinds, starts = _tokens(tokenizer, prompt, spans)
        first = 0
        if start >= 0:
            last = _pieces(style, messages[start])[-1][1]
            end = prompt.rindex(last, 0, spans[0][1]) + len(last)
            first = sum(at < end for at in starts)
        text, spans = "", []
        pieces = _pieces(style, message) if message else []
        for kind, piece in pieces[prompt.endswith("<|channel>thought\n") :]:
            spans, text = [*spans, (kind, len(text), len(piece))], text + piece
        own, own_kinds, _ = _tokens(tokenizer, text, spans)
        yield Expected(record["id"], turn, ids + own, len(ids), first, kinds[first:] + own_kinds)


def states_of(model, turn):
    """[token, layer, hidden], from the first token after the previous reply."""
    states = reference_states(reference_model(model), turn.ids).double().numpy()
    return states.transpose(1, 0, 2)[turn.first :]


def pooled(turn, states, position):
    kind, how = position.split("_")
    if kind == "prompt":
        return states[turn.prompt - 1 - turn.first]
    written = states[turn.prompt - turn.first :]
    own = written if kind == "written" else states[np.array(turn.kinds) == kind]
    if not len(own):
        return np.full((LAYERS, HIDDEN), np.nan)
    return own[-1] if how == "end" else own.mean(0)


def with_objects(message):
    functions = [x["function"] for x in message.get("tool_calls", ())]
    calls = [{"function": x | {"arguments": json.loads(x["arguments"])}} for x in functions]
    return message | ({"tool_calls": calls} if calls else {})


def _pieces(style, message):
    calls = [x["function"] for x in message.get("tool_calls", ())]
    pieces = style.write(message.get("reasoning_content"), message["content"], calls)
    pieces = [(kind, text) for kind, text in pieces if text]
    while pieces[-1][0] == "markup":
        pieces.pop()
    return pieces


def _tokens(tokenizer, text, spans):
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    parts = [(kind, at, at + size) for kind, at, size in spans if kind != "markup"]
    kinds = [
        next((kind for kind, start, stop in parts if a < stop and b > start), "markup")
        for a, b in found["offset_mapping"]
    ]
    return found["input_ids"], kinds, [start for start, _ in found["offset_mapping"]]
