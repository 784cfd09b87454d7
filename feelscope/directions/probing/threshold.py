"""The threshold above which a probe flags a given share of the negatives in new groups."""

import math

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from feelscope.directions.probing.examples import FEWEST_GROUPS
from feelscope.directions.probing.measures import allowed, even_groups

# A negative that ties with the threshold must stay under it when another pass rounds otherwise.
MARGIN = 1e-3
# With fewer degrees of freedom than this over the rate, simulated thresholds flagged too many.
REACH = 1 / 8


def set_threshold(
    negatives: list[tuple[np.ndarray, np.ndarray]], fpr: float, what: str
) -> tuple[np.ndarray | None, str]:
    """The thresholds [K] or None, and a sentence that says which. `negatives` has the logits and
    the groups of each direction's, and `what` names them."""
    count = min(len(logits) for logits, _ in negatives)
    groups = min(len(np.unique(own)) for _, own in negatives)
    rate = f"a false-positive rate of {100 * fpr:g}%"
    if not allowed(count, fpr):
        return None, (
            f"There is no threshold: {rate} needs {math.ceil(1 / fpr - 1e-9):,} {what}, not "
            f"{count:,}. Give more of them, or a higher rate."
        )
    cuts = [_cut(*x, fpr) + _allowance(*x, fpr) + MARGIN for x in negatives if groups > 1]
    if groups < FEWEST_GROUPS or not np.isfinite(cuts).all():
        needed = max(FEWEST_GROUPS, math.ceil(REACH / fpr) + 1)
        return None, (
            f"There is no threshold: the {what} are in too few groups ({groups:,}) to tell how "
            f"high a new one may score. For {rate}, give {needed:,} groups of about the same size."
        )
    return np.array(cuts, np.float32), f"The threshold is set for {rate}, on {count:,} {what}."


def _cut(logits: np.ndarray, groups: np.ndarray, fpr: float) -> float:
    """The cut at the lowest rank that flags at most `fpr` when each group is judged by the others.

    With one negative to a group, that is the usual conformal rank.
    """
    order = np.argsort(-logits, kind="stable")
    logits, groups = logits[order], groups[order]
    spare = min(allowed(len(logits), fpr), len(logits) - 1)
    own_above = pd.Series(groups).groupby(groups).cumcount().to_numpy()
    others_above = np.arange(len(logits)) - own_above
    if rank := np.sort(others_above)[spare]:
        return float(logits[rank - 1])
    # One group leads all the others, so a new one may lead it by as much.
    return float(logits[0] + logits[spare] - logits[(others_above == 0).sum()])


def _allowance(logits: np.ndarray, groups: np.ndarray, fpr: float) -> float:
    """How much higher a prediction bound lies for these groups than for independent negatives.

    A few groups understate how far a new one may be from them, which no rank can show. If they
    are too few for that bound as well, this is infinite.
    """
    count, worth = len(logits), max(2, even_groups(groups))
    means = pd.Series(logits).groupby(groups).transform("mean").to_numpy()
    between = means.var() * worth / (worth - 1)
    total = between + (logits - means).var()
    freedom = (worth - 1) * (total / between) ** 2 if between else math.inf
    if freedom < REACH / fpr:
        return math.inf
    grouped = stdtrit(freedom, 1 - fpr) * math.sqrt(total + between / worth)
    alone = stdtrit(count - 1, 1 - fpr) * logits.std(ddof=1) * math.sqrt(1 + 1 / count)
    return max(0, grouped - alone)
