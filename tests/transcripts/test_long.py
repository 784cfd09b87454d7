"""Long conversations: the same prompts as whole renderings give, for work that follows the text."""

import cProfile
import tracemalloc
from random import Random

import numpy as np
import pytest

from feelscope.engine.forest import make_packs
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint
from feelscope.reading.source import Block
from feelscope.reading.tokenising import tokenise
from feelscope.store.branches import Branches
from feelscope.transcripts import prompts
from feelscope.transcripts.parsing import parse_conversation
from feelscope.transcripts.turns import Tokeniser
from support.templates import SEARCHING, STYLES
from support.tiny import REWRITING_TEMPLATE, STRICT_TEMPLATE
from support.turns import TOOLS, reply, result, user, with_objects

# These look further back than any window: one numbers the turns, one counts them at the top.
NUMBERED = "{% for m in messages %}<start_of_turn>{{ loop.index }} {{ m.content }}{% endfor %}<eos>"
COUNTED = "{{ messages | length > 40 }}{% for m in messages %}<bos>{{ m.content }}{% endfor %}<eos>"
NO_TOKENS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
TEMPLATES = {name: style.template for name, style in STYLES.items()}
TEMPLATES |= {"numbered": NUMBERED, "counted": COUNTED, "no tokens": NO_TOKENS}


def chat_with(tiny, template):
    checkpoint = Checkpoint(tiny())
    checkpoint.tokenizer.chat_template = template
    return Chat(checkpoint)


def agent(turns, seed=0, calls=0.6, words=1):
    random, messages = Random(seed), [user("Q0")]
    for n in range(turns):
        thought = f"T{n}" if calls and random.random() < 0.7 else None
        if random.random() < calls:
            folders = "ab"[: random.randint(1, 2)]
            messages += [reply("", thought, *folders), *(result(f"R{n}{x}") for x in folders)]
            messages += [user(f"Q{n}")] * (calls < 1 and random.random() < 0.2)
        else:
            messages += [reply(f"A{n}" + " hello" * words, thought), user(f"Q{n}")]
    record = {"messages": messages, "tools": TOOLS if calls else None}
    return parse_conversation(record, 1, "here")


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_prompt_is_that_of_the_whole_history(tiny, name, monkeypatch):
    rendered_whole, window = {}, prompts.window

    def watched(chat, conversation, exchange, shown):
        if len(shown) == len(exchange.history):
            rendered_whole[id(exchange)] = exchange
        return window(chat, conversation, exchange, shown)

    monkeypatch.setattr(prompts, "window", watched)
    chat, conversation = chat_with(tiny, TEMPLATES[name]), agent(45, seed=len(name))
    block = Block([conversation], Branches({"no": ["Wrong", "No"]}, list(range(1, 45, 4))))
    _, spans, *_ = tokenise(block, Tokeniser(chat, 10**6), positions=["prompt_end"])
    for exchange, span in zip(block.exchanges_of(conversation), spans, strict=True):
        history = [message.to_record() for message in exchange.history]
        text = chat.render(history, TOOLS, thinking=exchange.thinking)
        assert span.tokens.tolist() == chat.tokenizer.encode(text, add_special_tokens=False)
    assert (len(rendered_whole) == len(spans)) == (name in ("numbered", "counted"))


def work_for(chat, conversation, context, monkeypatch):
    """The messages that the template is shown, and the most memory that is held."""
    shown, apply = [], chat.tokenizer.apply_chat_template

    def counted(messages, **options):
        shown.append(len(messages))
        return apply(messages, **options)

    with monkeypatch.context() as patch:
        patch.setattr(chat.tokenizer, "apply_chat_template", counted)
        tracemalloc.start()
        rows, spans, *_ = tokenise(
            Block([conversation], None), Tokeniser(chat, context), traced=True
        )
        make_packs([x.sequence for x in spans], 10**9, starts=[x.first for x in spans])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return np.array([sum(shown), peak]), rows


@pytest.mark.parametrize(
    ("template", "calls"),
    [(STRICT_TEMPLATE, 0), (REWRITING_TEMPLATE, 0), (STYLES["dropping"].template, 1)],
    ids=["appending", "rewriting", "one long task"],
)
def test_four_times_the_turns_take_about_four_times_the_work(tiny, monkeypatch, template, calls):
    chat = chat_with(tiny, template)
    few, many = (
        work_for(chat, agent(n, calls=calls, words=40), 10**6, monkeypatch)[0] for n in (30, 120)
    )
    assert (many / few < 5.5).all()  # it would be 16 if each turn held its whole prompt


@pytest.mark.parametrize("template", [STRICT_TEMPLATE, NO_TOKENS], ids=["usual", "no tokens"])
def test_turns_past_the_context_are_counted_but_not_held(tiny, monkeypatch, template):
    chat, conversation = chat_with(tiny, template), agent(160, calls=0, words=100)
    (_, few), _ = work_for(chat, agent(40, calls=0, words=100), 256, monkeypatch)
    (_, many), rows = work_for(chat, conversation, 256, monkeypatch)
    assert [row.status for row in rows[:3]] == ["ok", "ok", "too_long"] and many / few < 5.5
    assert rows[-1].prompt_tokens == len(chat.prompt_ids(list(map(tuple, conversation.messages))))


@pytest.mark.parametrize("calls", [0, 1], ids=["a chat", "one long task"])
def test_a_template_that_searches_for_each_message_takes_linear_work(tiny, calls):
    """Its text is no longer than another template's, so the steps that it takes are counted."""
    chat, steps = chat_with(tiny, SEARCHING), []
    for turns in (30, 120):
        block = Block([agent(turns, calls=calls)], None)
        with cProfile.Profile() as profile:
            _, spans, *_ = tokenise(block, Tokeniser(chat, 10**6), positions=["prompt_end"])
        steps.append(sum(x.callcount for x in profile.getstats()))
    assert steps[1] / steps[0] < 4.6
    *_, last = block.conversations[0].exchanges()
    records = [with_objects(message.to_record()) for message in last.history]
    wanted = chat.tokenizer.apply_chat_template(records, add_generation_prompt=True)
    assert spans[-1].tokens.tolist() == wanted["input_ids"]
