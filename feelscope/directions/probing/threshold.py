"""The threshold above which a probe flags a given share of new negatives."""

import math

import numpy as np
import pandas as pd

from feelscope.directions.probing.measures import allowed

# A negative that ties with the threshold must stay under it when another pass rounds otherwise.
MARGIN = 1e-3


def set_threshold(
    negatives: list[tuple[np.ndarray, np.ndarray]], fpr: float, what: str
) -> tuple[np.ndarray | None, str]:
    """The thresholds [K] or None, and a sentence that says which. `negatives` has the logits and
    the groups of each direction's, and `what` names them."""
    count = min(len(logits) for logits, _ in negatives)
    rate = f"a false-positive rate of {100 * fpr:g}%"
    remedy = "Give more of them, or a higher rate."
    if not allowed(count, fpr):
        needed = math.ceil(1 / fpr - 1e-9)
        return (
            None,
            f"There is no threshold: {rate} needs {needed:,} {what}, not {count:,}. {remedy}",
        )
    cuts = np.array([_cut(logits, groups, fpr) for logits, groups in negatives])
    if np.isnan(cuts).any():
        groups = min(len(np.unique(groups)) for _, groups in negatives)
        return None, (
            f"There is no threshold: the {count:,} {what} are in too few groups ({groups:,}) to "
            f"tell how high a new group may score, and {rate} may need "
            f"{math.ceil(1 / fpr - 1e-9):,} groups. {remedy}"
        )
    return (cuts + MARGIN).astype(
        np.float32
    ), f"The threshold is set for {rate}, on {count:,} {what}."


def _cut(logits: np.ndarray, groups: np.ndarray, fpr: float) -> float:
    """The cut at the lowest rank that flags at most `fpr` when each group is judged by the others.

    With one negative to a group, that is the usual conformal rank.
    """
    order = np.argsort(-logits, kind="stable")
    logits, groups, spare = logits[order], groups[order], allowed(len(logits), fpr)
    own_above = pd.Series(groups).groupby(groups).cumcount().to_numpy()
    others_above = np.arange(len(logits)) - own_above
    if rank := np.sort(others_above)[spare]:
        return float(logits[rank - 1])
    # One group leads all the others, so a new one may lead it by as much.
    lead = int((others_above == 0).sum())
    return math.nan if lead == len(logits) else float(logits[0] + logits[spare] - logits[lead])
