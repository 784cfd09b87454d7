"""What the words alone, and length alone, tell of the labels. Both are tuned as a probe is."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.sparse import hstack
from scipy.stats import rankdata
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from feelscope.directions.probing.choosing import HeldOut, choose, fit_folds
from feelscope.directions.probing.examples import Examples, Splits
from feelscope.directions.probing.ridge import Features

# Chinese and Japanese have no spaces, so each of their characters is a word. So is each mark and
# emoji, and each text has a start, so that none is empty.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD = rf"^|[^\W{UNSPACED}]+|\S"
MOST_TERMS = 30_000
LENGTH_BANDS = 12


def words_alone(examples: Examples, splits: Splits, device: torch.device) -> HeldOut:
    """TF-IDF of the words. The folds choose whether to add pairs of words, and the context."""
    features = _word_features(examples, device)
    return choose([fit_folds(x, examples.targets, splits)[0] for x in features])


def length_alone(examples: Examples, splits: Splits, device: torch.device) -> HeldOut:
    """The reply's length in tokens and in characters. The folds choose whether to add the length of
    what came before it, which tells a late turn from an early one."""
    choices = [[examples.lengths, list(map(len, examples.texts))]]
    if len(set(before := [x.length for x in examples.contexts])) > 1:
        choices.append([*choices[0], before])
    features = (x for lengths in choices for x in _length_features(lengths, device))
    return choose([fit_folds(x, examples.targets, splits)[0] for x in features])


def _length_features(lengths: list[Any], device: torch.device) -> Iterator[Features]:
    """Their ranks, and then bands of those, for a label that is commonest at middling lengths."""
    ranks = rankdata(lengths, axis=1).T / len(lengths[0])
    distances = (ranks[..., None] - np.linspace(0, 1, LENGTH_BANDS)) * LENGTH_BANDS
    for x in (ranks, np.exp(-(distances**2) / 2).reshape(len(ranks), -1)):
        scaled = (x - x[0]) / (x.std() or 1)
        yield Features.dense(torch.tensor(scaled, dtype=torch.float32, device=device))


def _word_features(examples: Examples, device: torch.device) -> Iterator[Features]:
    prompts, earlier = ([x[n] for x in examples.contexts] for n in (0, 1))
    for longest, contexts in ((1, [prompts, earlier]), (2, [prompts])):
        counter = TfidfVectorizer(
            token_pattern=WORD,
            ngram_range=(1, longest),
            min_df=2,
            max_features=MOST_TERMS,
            sublinear_tf=True,
            dtype=np.float32,
        )
        choices = [counter.fit_transform(examples.texts)]
        for texts in (x for x in contexts if len(set(x)) > 1):
            choices.append(hstack([choices[-1], counter.fit_transform(texts)], "csr"))
        for terms in choices:
            scaled = terms * terms.shape[1] ** 0.5  # to the size that the penalties are meant for
            yield Features(_sparse(scaled, device), _sparse(scaled.T.tocsr(), device))


def _sparse(matrix: Any, device: torch.device) -> Tensor:
    parts = matrix.sorted_indices()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            parts.indptr,
            parts.indices,
            parts.data,
            parts.shape,
            device=device,
            check_invariants=True,
        )
