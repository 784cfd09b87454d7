"""Chat templates that behave as the published ones of thinking models do.

What each would have its model write is spelled out here, and owes nothing to the product's way.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

TOOLS = """{% if tools %}<start_of_turn>tools\n{{ tools | tojson }}<end_of_turn>\n{% endif %}"""
LAST_USER = """{% set last = namespace(user=0) %}{% for m in messages %}
{%- if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"""
JSON_CALLS = """{% for c in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}
{{- '<tool_call>\\n' + c.function | tojson + '\\n</tool_call>' }}{% endfor %}"""
EMPTY_THOUGHT = "{{ '' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}"


def _qwen_like(shown):
    return (
        "{{ bos_token }}" + TOOLS + LAST_USER + "{% for m in messages %}"
        "{{ '<start_of_turn>' + ('user' if m.role == 'tool' else m.role) + '\\n' }}"
        "{% if m.role == 'tool' %}{{ '<result>\\n' + m.content + '\\n</result>' }}"
        "{% elif m.role != 'assistant' %}{{ m.content }}{% else %}"
        "{% if " + shown + " %}"
        "{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ m.content }}" + JSON_CALLS + "{% endif %}{{ '<end_of_turn>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<start_of_turn>assistant\\n' }}"
        + EMPTY_THOUGHT
        + "{% endif %}"
    )


DROPPING = _qwen_like("loop.index0 > last.user and (m.reasoning_content or loop.last)")
KEEPING = _qwen_like("true")

# Like SmolLM3's: it knows no field for thoughts or calls, and its header has the mode and the date.
INLINE = (
    "<start_of_turn>system\n{{ strftime_now('%d %B %Y') }} {{ '/think' if enable_thinking }}"
    "{% if tools %} Write <tool_call> for {{ tools | tojson }}{% endif %}{{ '<end_of_turn>\\n' }}"
    "{% for m in messages %}"
    "{{ '<start_of_turn>' + ('user' if m.role == 'tool' else m.role) + '\\n' }}"
    "{{ '<think>\\n\\n</think>\\n' if m.role == 'assistant' and not enable_thinking }}"
    "{{ m.content.replace('/no_think', '') + '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>assistant\\n' }}"
    "{{ '' if enable_thinking else '<think>\\n\\n</think>\\n' }}{% endif %}"
)

# Like DeepSeek-R1's: the prompt opens the thought, and no thought is ever shown.
OPENING = (
    "{{ bos_token }}" + TOOLS + "{% for m in messages %}{{ '<start_of_turn>' + m.role + '\\n' }}"
    "{{ m.content.split('</think>')[-1] }}" + JSON_CALLS + "{{ '<end_of_turn>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>assistant\\n' }}"
    "{{ '<think>\\n' if enable_thinking }}{% endif %}"
)

# Like Gemma 4's: results lie inside the model's turn, which goes on after them, and a thought is
# shown only beside a call, until the user speaks again. After a result, the prompt opens it.
CHANNEL = (
    "{{ bos_token }}{{ '<start_of_turn>system\\n<thought><end_of_turn>\\n' if enable_thinking }}"
    + TOOLS
    + LAST_USER
    + "{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ '<response>' + m.content | tojson + '</response>' }}{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}"
    "{{ '<start_of_turn>' + m.role + '\\n' }}{% endif %}"
    "{% if m.reasoning and m.tool_calls and loop.index0 > last.user %}"
    "{{ '<|channel>thought\\n' + m.reasoning + '\\n<channel|>' }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<|call>{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}<call|>{% endfor %}{{ m.content | trim }}"
    "{{ ('<eos>' if loop.last else '') if m.tool_calls else '<end_of_turn>\\n' }}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}"
    "{{ '<start_of_turn>assistant\\n' }}"
    "{{ '' if enable_thinking else '<|channel>thought\\n<channel|>' }}"
    "{% elif add_generation_prompt and enable_thinking %}{{ '<|channel>thought\\n' }}{% endif %}"
)

# Like Gemma 4's too: for each message it searches the others, and idles once it has its answer.
SEARCHING = """{{ bos_token }}
{%- for m in messages -%}
  {%- if m.role != 'tool' -%}
    {%- set before = namespace(role=none) -%}
    {%- for n in range(loop.index0 - 1, -1, -1) -%}
      {%- if not before.role -%}
        {%- if messages[n].role != 'tool' -%}{%- set before.role = messages[n].role -%}{%- endif -%}
      {%- endif -%}
    {%- endfor -%}
    {{- '<start_of_turn>' + m.role + '\\n' if before.role != m.role }}{{ m.content | trim }}
    {%- for c in m.tool_calls or [] %}<|call>{{ c.function | tojson }}<call|>{% endfor -%}
    {%- set results = namespace(over=false) -%}
    {%- for n in range(loop.index0 + 1, messages | length) -%}
      {%- if results.over -%}
      {%- elif messages[n].role == 'tool' -%}<thought>{{ messages[n].content }}
      {%- else -%}{%- set results.over = true -%}
      {%- endif -%}
    {%- endfor -%}
    {{- '<end_of_turn>' if not m.tool_calls -}}
  {%- endif -%}
{%- endfor -%}
{{- '<start_of_turn>assistant\\n<thought>' if add_generation_prompt -}}"""

# Like gpt-oss's: each part is a message of its own, and even plain speech names its channel.
# Thoughts are shown until a reply calls no tool.
HARMONY = (
    TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<start_of_turn>{{ m.role }}<|message|>{{ m.content }}<end_of_turn>{% else %}"
    "{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('not both') }}{% endif %}"
    "{% if m.thinking and not messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
    " | rejectattr('tool_calls') | list %}"
    "<start_of_turn>assistant<|channel|>analysis<|message|>{{ m.thinking }}<end_of_turn>{% endif %}"
    "{% for c in m.tool_calls or [] %}<start_of_turn>assistant to={{ c.function.name }}<|message|>"
    "{{ c.function.arguments | tojson }}<eos>{% endfor %}"
    "{% if not m.tool_calls %}<start_of_turn>assistant<|channel|>final<|message|>{{ m.content }}"
    "<end_of_turn>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant{% endif %}"
)


def _json_calls(calls):
    return "\n".join(f"<tool_call>\n{json.dumps(x)}\n</tool_call>" for x in calls)


def _tagged(opening, closing):
    def write(thought, said, calls):
        pieces = [("markup", opening), ("thought", thought), ("markup", closing)] * bool(thought)
        between = [("markup", "\n" * bool(said))]
        return [*pieces, ("reply", said), *between, ("call", _json_calls(calls))]

    return write


def _channel(thought, said, calls):
    pieces = [("markup", "<|channel>thought\n"), ("thought", thought), ("markup", "\n<channel|>")]
    written = "".join(f"<|call>{x['name']}{json.dumps(x['arguments'])}<call|>" for x in calls)
    return [*pieces * bool(thought), ("call", written), ("reply", said)]


def _harmony(thought, said, calls):
    again = "<end_of_turn><start_of_turn>assistant"
    pieces = [("markup", "<|channel|>analysis<|message|>"), ("thought", thought), ("markup", again)]
    written = [f"to={x['name']}<|message|>{json.dumps(x['arguments'])}" for x in calls]
    if calls:
        rest = [("markup", " "), ("call", "<eos><start_of_turn>assistant ".join(written))]
    else:
        rest = [("markup", "<|channel|>final<|message|>"), ("reply", said)]
    return pieces * bool(thought) + rest


def _as_text(message):
    """How SmolLM3's own examples give it a thought and calls."""
    calls = [x["function"] for x in message.get("tool_calls", ())]
    thought = message.get("reasoning_content")
    pieces = _tagged("<think>\n", "\n</think>\n")(thought, message["content"], calls)
    text = "".join(text for _, text in pieces)
    return {"role": message["role"], "content": text if calls else text.removesuffix("\n")}


class Style(NamedTuple):
    template: str
    write: Callable  # (thought, said, calls) -> [(kind, text)]
    as_history: Callable = dict


STYLES = {
    "dropping": Style(DROPPING, _tagged("<think>\n", "\n</think>\n\n")),
    "keeping": Style(KEEPING, _tagged("<think>\n", "\n</think>\n\n")),
    "inline": Style(INLINE, _tagged("<think>\n", "\n</think>\n"), _as_text),
    "opening": Style(OPENING, _tagged("", "\n</think>\n\n")),
    "channel": Style(CHANNEL, _channel, lambda x: x | {"reasoning": x.get("reasoning_content")}),
    "harmony": Style(HARMONY, _harmony, lambda x: x | {"thinking": x.get("reasoning_content")}),
}
