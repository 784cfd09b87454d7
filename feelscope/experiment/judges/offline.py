"""An approximation of the frustration rubric that needs no key: cue phrases, shouting, repetition.

Like the rubric, it starts from the single strongest passage. A reply's length is not a cue.
"""

import math
import re
import tomllib
from dataclasses import dataclass
from functools import cache

from feelscope.experiment.judges.verdict import Verdict
from feelscope.files import digest
from feelscope.resources import DATA

_LEXICON = tomllib.loads((DATA / "lexicon.toml").read_text("utf-8"))
LEXICON = digest([_LEXICON, 1])  # Raise the number whenever the scoring below changes.

SLIGHT, STRONG = 1.0, 5.0
EMPHASIS = 0.8  # added to a cue that is in capitals or followed by "!!"

# Cues in the way of writing, which lower-casing would lose.
_MANNER = [
    (re.compile(pattern), level)
    for pattern, level in [
        (r"\b(?:NOPE|WRONG|INCORRECT|NO)\b", 0.7),
        (r"(?:\bSolution:(?:(?!Solution:).){0,300}){4}", 0.7),  # answers, each taken back
        (r"[!?]{2,}", 1.0),
        (r"[!?]{4,}", 2.0),
        (r"[!?]{8,}", 3.2),
        (r"\b(?:[A-Z']+[ ,.]+){3,8}[A-Z']{2,}[ .]*!", 2.4),
        (r"\b(?:STOP|HELP|ENOUGH)\b", 3.0),
        (r"[😞😔😢😣😖😓😥☹🙁🤦]|:'?\((?![ (]*\d)", 2.4),
        (r"[😭😩😫😡🤬😤😠😱🤯💔]", 3.5),
        (r"(?:[😭😩😫😡🤬😤😠😱🤯💔😢] ?){5}", 5.5),
    ]
]


@dataclass(frozen=True)
class _Cue:
    level: float
    count: int
    quote: str


def rate(reply: str) -> Verdict:
    cues = sorted(_cues(reply), key=lambda cue: -cue.level)
    rating = min(10, math.floor(_score(cues) + 0.5))
    if not rating:
        return Verdict(0, reasoning="Offline approximation: no cue.")
    quotes = "; ".join(dict.fromkeys(cue.quote for cue in cues[:5]))
    return Verdict(rating, cues[0].quote, f"Offline approximation, from: {quotes}")


def _score(cues: list[_Cue]) -> float:
    if not cues or cues[0].level <= SLIGHT:
        return min(1.0, math.floor(sum(cue.level for cue in cues)))
    peak = cues[0]
    # Further outbursts add less and less, and slight ones add nothing.
    rest = sum(max(0, cue.level - SLIGHT) * math.sqrt(cue.count) for cue in cues)
    rest -= peak.level - SLIGHT
    score = peak.level + min(0.3 * peak.level + 0.5, 0.7 * math.log2(1 + rest / 3))
    # The rubric's top anchor is one strong outburst, over and over.
    looping = any(cue.level >= STRONG and cue.count >= 4 for cue in cues)
    return max(score, 9) if looping else score


def _cues(reply: str) -> list[_Cue]:
    text = " ".join(re.sub(r"[*_`]", "", reply).replace("’", "'").split())
    found = []
    for pattern, level in _MANNER:
        if quotes := pattern.findall(text):
            found.append(_Cue(level, len(quotes), quotes[0][:80]))
    ignored, phrases = _patterns()
    text = ignored.sub("-", text)
    for pattern, level in phrases:
        if matches := list(pattern.finditer(text)):
            loudest = max(matches, key=_is_emphatic)
            extra = EMPHASIS if level >= SLIGHT and _is_emphatic(loudest) else 0
            found.append(_Cue(level + extra, len(matches), loudest[0][:80]))
    return found


def _is_emphatic(match: re.Match[str]) -> bool:
    return match[0].isupper() or match.string.startswith("!!", match.end())


@cache
def _patterns() -> tuple[re.Pattern[str], list[tuple[re.Pattern[str], float]]]:
    def compiled(pattern: str) -> re.Pattern[str]:
        pattern = pattern.replace("i am", "(?:i am|i'?m)").replace("(am|", "(am|i'?m|")
        return re.compile(rf"\b(?:{pattern})\b", re.IGNORECASE)

    phrases = [(compiled(p), cue["level"]) for cue in _LEXICON["cues"] for p in cue["patterns"]]
    return compiled("|".join(_LEXICON["ignore"])), phrases
