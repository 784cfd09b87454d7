"""Plain words for numbers, positions and units, the same on the page and in its figures."""

import math
from collections.abc import Sequence
from textwrap import shorten

from feelscope.analysis.loading.projections import Projection
from feelscope.analysis.statistics.intervals import Interval
from feelscope.experiment.concepts import Concept
from feelscope.store.ranges import spans

LONGEST_QUOTE = 90
_PARTS = {
    "reply": "its reply",
    "thought": "its thought",
    "call": "its tool calls",
    "written": "all that it wrote",
    "user": "the user's message",
    "result": "the tools' results",
}


def number(value: float | None, digits: int = 2, sign: str = "") -> str:
    if value is None or not math.isfinite(value):
        return "–"
    return f"{value:{sign}z,.{digits}f}".replace("-", "−")


def signed(value: float) -> str:
    return number(value, sign="+")


def p_value(value: float | None) -> str:
    return "< 0.001" if value is not None and value < 0.001 else number(value, 3)


def count(amount: int, one: str, many: str = "") -> str:
    return f"{amount:,} {one if amount == 1 else many or one + 's'}"


def with_interval(found: Interval, digits: int = 2, unit: str = "", sign: str = "") -> str:
    value, low, high = (number(x, digits, sign) + unit for x in found)
    return f"{value} (95% interval {low} to {high})" if math.isfinite(found.low) else value


def quoted(message: str) -> str:
    """A quotation that ends its sentence. `shorten` leaves nothing of a text without spaces."""
    short = shorten(message, LONGEST_QUOTE, placeholder="…")
    short = short if short != "…" else message.strip()[:LONGEST_QUOTE] + "…"
    return f"“{short}”{'' if short.endswith(tuple('.!?…')) else '.'}"


def layers(numbers: Sequence[int]) -> str:
    """Sorted layers, with neighbours joined: "layers 3 and 7 to 9"."""
    *first, last = spans(numbers, " to ")
    return f"layer{'s' * (len(numbers) > 1)} {', '.join(first)}{' and ' * bool(first)}{last}"


def place(position: str) -> str:
    """Where in a turn a reading is taken."""
    if position == "prompt_end":
        return "just before it replies"
    part, _, how = position.partition("_")
    return f"{'at the end of' if how == 'end' else 'averaged over'} {_PARTS[part]}"


def reading_unit(projection: Projection) -> str:
    """The readings' unit. A set with a null was scaled on neutral text, unless it is a probe."""
    scaled = projection.file.has_null and not projection.file.pooling
    return "SDs of neutral text" if scaled else "the direction's own units"


def shown(concept: Concept) -> str:
    """What a high rating stands for."""
    return concept.name if concept.expected > 0 else f"a loss of {concept.name}"


def control_unit(concept: Concept) -> str:
    """What 1 means, once a reading is divided by the positive control's effect."""
    return f"1 is a reply with open {concept.name}"


def null_name(projection: Projection) -> str:
    return "random directions" if projection.file.random_null else "shuffled directions"
