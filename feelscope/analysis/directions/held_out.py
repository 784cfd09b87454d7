"""Deciding what a file can fairly be scored on."""

import json
import math
from dataclasses import dataclass
from typing import Any

from feelscope.engine.directions import Directions
from feelscope.errors import UserError
from feelscope.experiment.stories import UNTITLED, Corpus, label

HELD_OUT_SHARE = 0.25


@dataclass(frozen=True)
class Trial:
    """Score on `topics`: the file itself, or else a copy rebuilt on `rebuild_on`."""

    topics: frozenset[str]
    rebuild_on: list[str] | None
    account: str  # for the reader of the result


def plan_trial(directions: Directions, corpus: Corpus) -> Trial:
    if not set(map(label, directions.names)) & set(corpus.names):
        raise UserError(
            f"{corpus.path} has texts for none of these directions. It has "
            f"{', '.join(corpus.names[:8])}; they are {', '.join(directions.names[:8])}."
        )
    built_on = recorded(directions, "topics")
    if not isinstance(built_on, list):
        account = (
            f"Scored on all of {corpus.path.name}. The file does not record what it was built on: "
            "if it saw these topics, the AUCs are too high."
        )
        return Trial(frozenset(corpus.topics), None, account)
    same_corpus = directions.metadata.get("corpus") == corpus.hash
    # A text with no topic may be one of the build's, unless this is the corpus that it split.
    unseen = frozenset(
        topic
        for topic in corpus.topics
        if topic not in built_on and (same_corpus or not topic.startswith(UNTITLED))
    )
    if unseen:
        account = f"Scored on {_counted(unseen)} that the build never read."
        if not same_corpus and any(str(topic).startswith(UNTITLED) for topic in built_on):
            account += " Its own texts had no topics, so an overlap cannot be ruled out."
        return Trial(unseen, None, account)
    if len(corpus.topics) < 2:
        raise UserError(
            f"{corpus.path} has one topic, and the directions were built on it. "
            "Check them on stories about something else."
        )
    rebuild_on, held = corpus.split(math.ceil(HELD_OUT_SHARE * len(corpus.topics)), seed=0)
    account = (
        f"No topic in {corpus.path.name} is new to the file, so the AUCs are those of a copy, "
        f"rebuilt by the same method without {_counted(frozenset(held))} and scored on those. "
        "To score the file itself, build it with --hold-out."
    )
    return Trial(frozenset(held), rebuild_on, account)


def recorded(directions: Directions, key: str) -> Any:
    """What `directions build` noted under `key`, or None in a file from elsewhere."""
    if "corpus" not in directions.metadata:
        return None
    try:
        return json.loads(directions.metadata.get(key, "null"))
    except (ValueError, RecursionError):
        return None


def _counted(topics: frozenset[str]) -> str:
    untitled = all(topic.startswith(UNTITLED) for topic in topics)
    kind = "random part" if untitled else "topic"
    return f"{len(topics)} {kind}{'s' * (len(topics) > 1)}"
