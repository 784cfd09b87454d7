import pytest
import torch

from support.kernel_checks import activate, assert_rows_close, both_paths, exact, sampler

pytestmark = [both_paths, pytest.mark.parametrize("activation", ["gelu_tanh", "silu"])]


@pytest.mark.parametrize(("tokens", "width"), [(1, 5), (128, 512), (131, 2112)])
def test_gated(kernels, device, dtype, activation, tokens, width):
    gate_up = 2 * sampler(device, dtype)(tokens, 2 * width)
    gate, up = exact(gate_up).chunk(2, dim=1)
    assert_rows_close(kernels.gated(gate_up, activation), activate(gate, activation) * up, dtype)


@pytest.mark.filterwarnings("error")
def test_extreme_gates_neither_overflow_nor_leak(kernels, device, dtype, activation):
    gate_up = torch.tensor([[-65536, -128, 0, 128, 65536, 1, 1, 1, 1, 1]]).to(device, dtype)
    found = kernels.gated(gate_up, activation)[0].tolist()
    assert found == pytest.approx([0, 0, 0, 128, 65536], abs=1e-20, rel=1e-6)
