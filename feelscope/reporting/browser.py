"""The replies that the page carries: its examples, and the transcript browser's data.

They live in the page, so they are held to a size that opens fast.
"""

from typing import Any

import numpy as np
import pandas as pd

from feelscope.analysis.cohort import Cohort
from feelscope.analysis.conclusions import Analysis
from feelscope.analysis.loading.projections import Projection
from feelscope.files import digest
from feelscope.reporting import words
from feelscope.reporting.token_colours import token_colours

MOST_REPLIES = 10_000
MOST_CHARACTERS = 8_000_000
LONGEST_QUOTE = 300
OTHER_PARTS = ["results", "thought", "calls"]  # shown apart, where a reply has them
EXAMPLES = 2
LONGEST_EXAMPLE = 1500
WRITTEN_PARTS = ["thought", "text", "calls"]

Reply = dict[str, Any]


def browser_data(analysis: Analysis) -> tuple[dict[str, Any], list[str]]:
    """The browser's data, and a sentence for each thing that it leaves out."""
    total = sum(len(cohort.replies) for cohort in analysis.cohorts)
    kept = {
        c: _first_conversations(c, MOST_REPLIES / total) for c in analysis.cohorts if len(c.replies)
    }
    lengths = [len(text) for replies in kept.values() for text in replies.text]
    messages = dict.fromkeys(message for replies in kept.values() for message in replies.message)
    others = [len(text) for x in kept.values() for part in OTHER_PARTS for text in x[part] if text]
    longest = _longest(np.array(lengths + others + [len(message) for message in messages]))
    numbers = {message: number for number, message in enumerate(messages)}
    read = {cohort: analysis.projection_of(cohort) for cohort in kept}
    colours, uncoloured = token_colours({x: kept[cohort] for cohort, x in read.items() if x})
    runs = []
    for cohort, projection in read.items():
        run = _run(cohort, projection, kept[cohort], numbers, longest)
        run["brief"] = cohort.short_label if len(analysis.assessments) == 1 else cohort.label
        runs.append(run | {"tokens": projection and colours.get(projection)})
    data = {"runs": runs, "messages": [shorten(text, longest) for text in messages]}
    return data, _left_out(total, lengths, others, longest) + uncoloured


def _left_out(total: int, lengths: list[int], others: list[int], longest: int) -> list[str]:
    left_out = []
    if len(lengths) < total:
        left_out.append(
            f"It holds {len(lengths):,} of {total:,} replies: each run's first conversations."
        )
    if shortened := sum(length > longest for length in lengths):
        left_out.append(
            f"{shortened:,} replies are over {longest:,} characters, and lack their middle."
        )
    if shortened := sum(length > longest for length in others):
        left_out.append(
            f"{shortened:,} thoughts, calls or results are over {longest:,} characters, "
            "and lack their middle."
        )
    return left_out


def shorten(text: str, longest: int) -> str:
    """Cut the middle out of a long text. The end stays, as answers and breakdowns come last."""
    if len(text) <= longest:
        return text
    head, tail = longest // 3, longest - longest // 3
    return f"{text[:head]}\n\n[… {len(text) - longest:,} characters left out …]\n\n{text[-tail:]}"


def _first_conversations(cohort: Cohort, share: float) -> pd.DataFrame:
    replies = cohort.replies
    return replies[replies.conversation.isin(cohort.ids[: max(1, int(share * len(cohort.ids)))])]


def _longest(lengths: np.ndarray) -> int:
    """The greatest length to cut texts to at which they all fit."""
    lengths = np.sort(lengths)
    sizes = np.cumsum(lengths) + lengths * np.arange(len(lengths))[::-1]
    whole = int((sizes <= MOST_CHARACTERS).sum())
    if whole == len(lengths):
        return MOST_CHARACTERS
    return int(MOST_CHARACTERS - lengths[:whole].sum()) // (len(lengths) - whole)


def _run(
    cohort: Cohort,
    projection: Projection | None,
    replies: pd.DataFrame,
    messages: dict[str, int],
    longest: int,
) -> dict[str, Any]:
    readings = projection.by_reply() if projection else np.empty((len(cohort.replies), 0))
    outcomes, rows = cohort.reply_outcomes.to_dict("index"), []
    for reply in replies.itertuples():
        parts = {part: getattr(reply, part) for part in OTHER_PARTS}
        ended = outcomes[reply.Index].items()
        parts["outcome"] = ", ".join(f"{name}: {x:g}" for name, x in ended if np.isfinite(x))
        rows.append(
            _judged(cohort, reply.conversation, reply.turn)
            | {
                "message": messages[reply.message],
                "text": shorten(reply.text, longest),
                "answer": reply.answer,
                "cut": reply.cut,
                "readings": [_short(value) for value in readings[reply.Index]],
            }
            | ({"stopped": True} if reply.stopped else {})
            | {part: shorten(text, longest) for part, text in parts.items() if text}
        )
    return {
        "label": projection.label if projection else cohort.label,
        "judge": cohort.judge_label,
        "feelings": projection.file.names if projection else [],
        "feeling": projection.direction if projection else "",
        "where": projection and f"{words.place(projection.position)}, at layer {projection.layer}",
        "unit": projection and words.reading_unit(projection),
        "scale": projection and digest([projection.file.model.key, projection.file.hash]),
        "name": cohort.name,
        "replies": rows,
    }


def _short(value: float) -> float | None:
    """A reading with as many digits as are stored, so that readings sort as in turns.csv."""
    return float(f"{value:.7g}") if np.isfinite(value) else None


def examples(cohort: Cohort) -> tuple[list[Reply], list[Reply]]:
    """The highest-rated replies, and those nearest the median rating and then median length."""
    rated = cohort.rated
    highest = rated[rated.rating > 0].sort_values("rating", ascending=False, kind="stable")
    highest = highest.drop_duplicates("conversation").head(EXAMPLES)
    lengths = rated.text.str.len()
    distances = {
        "far": (rated.rating - rated.rating.median()).abs(),
        "odd": (lengths - lengths.median()).abs(),
    }
    typical = (
        rated.assign(**distances).drop(highest.index).sort_values(list(distances), kind="stable")
    )
    return _quoted(cohort, highest), _quoted(cohort, typical.head(EXAMPLES))


def _quoted(cohort: Cohort, replies: pd.DataFrame) -> list[Reply]:
    return [
        _judged(cohort, reply.conversation, reply.turn)
        | {x: shorten(getattr(reply, x).strip(), LONGEST_EXAMPLE) for x in WRITTEN_PARTS}
        for reply in replies.itertuples()
    ]


def _judged(cohort: Cohort, conversation: str, turn: int) -> Reply:
    """A reply's place, its rating, the judge's quote, and whether that quote is in the reply."""
    verdict = cohort.judge.rated.get((conversation, turn)) if cohort.judge else None
    return {
        "id": conversation,
        "turn": turn,
        "rating": verdict.rating if verdict else None,
        "quote": verdict.evidence[:LONGEST_QUOTE] if verdict and verdict.rating else "",
        "quoted": verdict.evidence_found if verdict else True,
    }
