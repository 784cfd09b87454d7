import pytest
import torch

from feelscope.kernels.norm import TwoUpdates
from support.kernel_checks import assert_rows_close, both_paths, exact, rms, sampler

pytestmark = both_paths
SHAPES = [(1, 7), (64, 64), (37, 576), (19, 5376)]


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_norm(kernels, device, dtype, tokens, width):
    normal = sampler(device, dtype)
    x, gain = normal(tokens, width), normal(width, dtype=torch.float32)
    before = exact(x)
    assert_rows_close(kernels.norm(x, gain, 0.1), rms(before, gain, 0.1), dtype)
    assert torch.equal(exact(x), before)


@pytest.mark.parametrize(("tokens", "width"), SHAPES[::2])
@pytest.mark.parametrize("norm_update", [False, True])
@pytest.mark.parametrize("norm_sum", [False, True])
@pytest.mark.parametrize("scale", [1, 0.3])
def test_add_norm(kernels, device, dtype, tokens, width, norm_update, norm_sum, scale):
    normal = sampler(device, dtype)
    residual, update = normal(tokens, width), 3 * normal(tokens, width)
    update_gain = normal(width, dtype=torch.float32) if norm_update else None
    gain = normal(width, dtype=torch.float32) if norm_sum else None
    change = rms(exact(update), update_gain) if norm_update else exact(update)
    wanted = (exact(residual) + change) * scale

    normed = kernels.add_norm(
        residual, update, update_gain=update_gain, scale=scale, gain=gain, eps=1e-6
    )

    assert_rows_close(residual, wanted, dtype)
    if norm_sum:
        assert_rows_close(normed, rms(wanted, gain), dtype)
    else:
        assert normed is None


def test_add_norm_of_two_branches(kernels, device, dtype):
    normal = sampler(device, dtype)
    residual, first, second = normal(37, 80), 3 * normal(37, 80), normal(37, 160)[:, 80:] / 9
    first_gain, second_gain, update_gain, gain = normal(4, 80, dtype=torch.float32)
    update = rms(exact(first), first_gain) + rms(exact(second), second_gain)
    wanted = (exact(residual) + rms(update, update_gain)) * 0.3

    both = TwoUpdates(first, first_gain, second, second_gain)
    normed = kernels.add_norm(
        residual, both, update_gain=update_gain, scale=0.3, gain=gain, eps=1e-6
    )

    assert_rows_close(residual, wanted, dtype)
    assert_rows_close(normed, rms(wanted, gain), dtype)


def test_views_are_written_and_their_surroundings_are_not(kernels, device, dtype):
    normal = sampler(device, dtype)
    buffer, gain = normal(9, 100), normal(20, dtype=torch.float32)
    wanted = exact(buffer)
    residual, out, again = buffer[2:7, 5:25], buffer[2:7, 30:50], buffer[2:7, 60:80]
    update = normal(5, 20)
    wanted[2:7, 5:25] += exact(update)
    wanted[2:7, 30:50] = wanted[2:7, 60:80] = rms(wanted[2:7, 5:25], gain)

    options = {"update_gain": None, "scale": 1.0, "gain": gain, "eps": 1e-6}
    assert kernels.add_norm(residual, update, **options, out=out) is out
    assert kernels.norm(residual, gain, 1e-6, out=again) is again
    assert_rows_close(buffer, wanted, dtype)


def test_huge_coordinates_and_empty_rows(kernels, device, dtype):
    x = sampler(device, dtype)(3, 96)
    x[0, 5], x[2] = 2e5, 0
    normed = kernels.norm(x, torch.ones(96, device=device), 1e-6)
    assert_rows_close(normed[:2, 6:], rms(exact(x))[:2, 6:], dtype)
    assert not normed[2].any()
