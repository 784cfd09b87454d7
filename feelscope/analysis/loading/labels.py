"""Ratings and outcomes, named and laid out to stand beside readings."""

import logging
import re
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from feelscope.experiment.judges.ratings import (
    Place,
    Ratings,
    RatingStore,
    rating_stores,
    read_imported,
    read_ratings,
)
from feelscope.models.identity import public_name
from feelscope.store.hdf5 import AXES, COLUMNS
from feelscope.store.run import Run
from feelscope.transcripts.conversations import Conversation

if TYPE_CHECKING:
    import xarray

# The names that a Dataset or an exported table may have, so that an outcome has one name in all.
OURS = {*COLUMNS, *AXES, *(axis for axes in AXES.values() for axis in axes), "states", "hidden"}
OURS |= {"projection", "norm", "reader", "directions", "token", "token_id", "kind", "text"}


def label_table(conversations: Iterable[Conversation], run: Run | None) -> pd.DataFrame:
    """A row for each conversation and turn, with a column for each judge and each outcome.

    `rating` repeats the first judge's column. Outside a run, the only ratings are `scores`.
    If a limit ended any reply, the column `stopped` is 1 for those.
    """
    places, outcomes, replies, scored = list[Place](), [], set[Place](), []
    stopped = set[Place]()
    for conversation in conversations:
        stopped.update((conversation.id, turn) for turn in conversation.stopped)
        ended = {str(name): x for name, x in conversation.outcomes.items()}
        for exchange in conversation.exchanges():
            places.append((conversation.id, exchange.turn))
            outcomes.append(ended)
            if run and exchange.message is not None and exchange.turn >= run.from_turn:
                replies.add(places[-1])
        if conversation.scores and not run:
            scored.append(conversation)
    judges = read_ratings(run) if run else [read_imported(scored)]
    if run:
        for judge in list[Ratings | None](judges) or [None]:
            warn_of_unrated(run, replies, judges, judge)
    columns: dict[str, Iterable[float]] = {}
    for rater in (x for x in judges if x.rated):
        ratings = [rater.rated[at].rating if at in rater.rated else np.nan for at in places]
        columns.setdefault("rating", ratings)
        columns[_free_name(f"rating_{public_name(rater.judge)}", columns)] = ratings
    if stopped:
        columns["stopped"] = [at in stopped for at in places]
    # Names that need no change go first, so that they are not displaced.
    for name in sorted(set().union(*outcomes), key=lambda x: (not x.isidentifier(), x)):
        plain = name[:1].isalpha() and name not in OURS and name.split("_")[0] != "rating"
        values = [x.get(name, np.nan) for x in outcomes]
        columns[_free_name(name if plain else f"outcome_{name}", columns)] = values
    index = pd.MultiIndex.from_tuples(places, names=["conversation", "turn"])
    return pd.DataFrame(columns, index, dtype=float)


def labels_of(rows: "pd.DataFrame | xarray.Dataset", table: pd.DataFrame) -> dict[str, np.ndarray]:
    """The table's columns for these rows. A what-if did not happen, so it has NaN in each."""
    turns = np.where(rows.branch == "", rows.turn, 0) if "branch" in rows else rows.turn
    found = table.reindex(pd.MultiIndex.from_arrays([np.array(rows.conversation), turns]))
    return {name: values.to_numpy(copy=True) for name, values in found.items()}


def add_labels(dataset: "xarray.Dataset", table: pd.DataFrame) -> None:
    """Make each column of the table a coordinate of the dataset's replies."""
    dataset.coords.update({name: ("reply", x) for name, x in labels_of(dataset, table).items()})


def warn_of_unrated(
    run: Run, replies: Iterable[Place], judges: list[Ratings], judge: Ratings | None
) -> None:
    """Warn of replies whose verdict is gone, because the text was edited or the verdict lost."""
    unrated = set(replies)
    if judge is None:  # as when a judge's verdicts are all gone
        stores = [] if judges else rating_stores(run)
    else:
        unrated = unrated.difference(judge.rated, judge.unparsed, judge.skipped)
        stores = [RatingStore.named(run, judge.judge)]
    for path in (store.verdicts.path for store in stores):
        if unrated and path.exists():
            logging.getLogger(__name__).warning(
                "%d replies in %s have no verdict in %s. Run `feelscope judge` again.",
                *(len(unrated), run.conversations_path, path),
            )


def _free_name(wanted: str, taken: Container[str]) -> str:
    """A name of letters, digits and underscores, which Python, netCDF and spreadsheets all take."""
    name = re.sub(r"\W", "_", wanted)
    while name in taken or name in OURS:
        name += "_"
    return name
