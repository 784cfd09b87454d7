"""The ways in which a probe makes one score of a text's tokens."""

import numpy as np

MEAN, LAST, PEAK = POOLINGS = ("mean", "last", "peak")
TOKEN = "token"  # what a stop records in place of a pooling, if one token made it
WINDOW = 10  # tokens in the running mean whose highest value is the peak


def pool(values: np.ndarray, pooling: str, window: int = WINDOW) -> tuple[np.ndarray, np.ndarray]:
    """Pool `values` [token, ...]. It gives the scores, and the last token that each one rests on.

    The peak of a text that is shorter than the window is its mean.
    """
    last = np.full(values.shape[1:], len(values) - 1)
    if pooling == LAST:
        return values[-1].astype(np.float64), last
    if pooling == MEAN or len(values) <= window:
        return values.mean(0, dtype=np.float64), last
    sums = values.cumsum(0, dtype=np.float64)
    running = np.concatenate([sums[window - 1 : window], sums[window:] - sums[:-window]]) / window
    return running.max(0), running.argmax(0) + window - 1
