import numpy as np
import pytest
import torch

from support.kernel_checks import assert_rows_close, both_paths, exact, sampler

pytestmark = both_paths


def pool(kernels, states, readings):
    index = np.concatenate(readings)
    offsets = np.cumsum([0, *map(len, readings)])
    tables = (torch.tensor(x, dtype=torch.int32, device=states.device) for x in (index, offsets))
    return kernels.pool(states, *tables)


@pytest.mark.parametrize("width", [5, 128, 1100])
def test_pool(kernels, device, dtype, width):
    states = sampler(device, dtype)(300, width) + 1
    random = np.random.default_rng(0)
    readings = [random.integers(300, size=size) for size in (1, 2, 33, 64, 65, 66, 2100, 1)]
    pooled = pool(kernels, states, readings)
    wanted = torch.stack([exact(states)[rows].mean(dim=0) for rows in readings])
    assert_rows_close(pooled, wanted, torch.float32)
    assert torch.equal(pooled[0], states[readings[0][0]].float())


@pytest.mark.parametrize(
    ("readings", "width", "count"), [(1, 5, 3), (128, 512, 128), (130, 600, 171), (3, 5376, 700)]
)
def test_project(kernels, device, readings, width, count):
    normal = sampler(device, torch.float32)
    pooled, center, directions = normal(readings, width), normal(width), normal(count, width)
    wanted = (exact(pooled) - exact(center)) @ exact(directions).T
    assert_rows_close(kernels.project(pooled, center, directions), wanted, torch.float32)


def test_a_huge_coordinate_does_not_drown_the_signal(kernels, device):
    normal = sampler(device, torch.float32)
    states, center, direction = normal(3000, 40), normal(40), normal(1, 40)
    states[:, 7] += 2e5
    center[7] += 2e5
    pooled = pool(kernels, states, [np.arange(3000), [5]])
    wanted = torch.stack([exact(states).mean(dim=0), exact(states)[5]])
    assert (exact(pooled) - wanted).abs().max() <= 2**-7 + 1e-5  # half a float32 step at 2e5

    wanted = (exact(pooled) - exact(center)) @ exact(direction).T
    assert (exact(kernels.project(pooled, center, direction)) - wanted).abs().max() < 1e-5


def test_no_readings(kernels, device, dtype):
    states = sampler(device, dtype)(4, 8)
    offsets = torch.zeros(1, dtype=torch.int32, device=device)
    pooled = kernels.pool(states, offsets[:0], offsets)
    assert kernels.project(pooled, states[0].float(), states[1:].float()).shape == (0, 3)
