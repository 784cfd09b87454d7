from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from feelscope.directions import methods
from feelscope.directions.labels import Shuffler
from feelscope.directions.sums import Sums


def summed(rows, labels, batch):
    sums = Sums(products=True)
    membership = torch.nn.functional.one_hot(torch.tensor(labels))
    for part, member in zip(torch.tensor(rows).split(batch), membership.split(batch), strict=True):
        sums.add(part, member)
    return sums


@given(batch=st.integers(1, 70), seed=st.integers(0, 99))
def test_a_huge_coordinate_drowns_nothing_at_any_batch_size(batch, seed):
    rows = np.random.default_rng(seed).normal([87_000, 0, -2e5], size=(60, 3)).astype(np.float32)
    labels = np.arange(60) % 2
    sums, exact = summed(rows, labels, batch), rows.astype(float)
    means = np.stack([exact[0::2].mean(axis=0), exact[1::2].mean(axis=0)])
    within = np.cov((exact - means[labels]).T, ddof=2)
    np.testing.assert_allclose(sums.covariance(slice(2)), within, atol=1e-4)
    np.testing.assert_allclose(sums.means(slice(2)) + sums.shift, means, rtol=0, atol=1e-5)


def test_what_is_kept_does_not_grow_with_the_rows():
    def size(count):
        sums = summed(np.ones((count, 4), np.float32), np.arange(count) % 2, 10)
        return sum(x.untyped_storage().nbytes() for x in vars(sums).values() if torch.is_tensor(x))

    assert size(10) == size(1000)


@given(scales=st.lists(st.floats(1e-3, 1e5), min_size=5, max_size=5))
def test_readings_do_not_depend_on_a_coordinates_scale(scales):
    draw = torch.Generator().manual_seed(0)
    states = torch.randn(40, 5, generator=draw).double().cumsum(dim=1)

    def readings(x):
        covariance = x.T.cov()
        whitened = methods.whiten(x[:2], covariance, covariance.diagonal())
        both = torch.cat([whitened, methods.remove_components(x[:2], covariance)])
        return x @ methods.unit_variance(both, covariance).T

    torch.testing.assert_close(readings(states * torch.tensor(scales)), readings(states))


def test_a_constant_coordinate_gets_no_weight():
    covariance = torch.diag(torch.tensor([4.0, 0.0])).double()
    vector = torch.tensor([[2.0, 0.0]]).double()
    assert methods.whiten(vector, covariance, covariance.diagonal()).tolist() == [[0.5, 0]]


@given(counts=st.lists(st.integers(1, 6), min_size=2, max_size=5), seed=st.integers(0, 99))
def test_each_shuffle_is_a_permutation_of_the_labels(counts, seed):
    shuffler = Shuffler(counts, 3, seed)
    for shuffle in np.stack([shuffler.draw() for _ in range(sum(counts))], axis=1):
        assert np.bincount(shuffle).tolist() == counts


def test_every_permutation_is_equally_likely():
    shuffler = Shuffler([2, 1, 1], 12_000, seed=0)
    seen = Counter(zip(*(shuffler.draw() for _ in range(4)), strict=True))
    assert len(seen) == 12
    assert all(880 < count < 1120 for count in seen.values())  # 1,000 ± 4 deviations
