import pytest
import torch

from support.grids import slow
from support.kernel_checks import assert_rows_close, both_paths, expert_inputs, one_token_at_a_time

pytestmark = both_paths


def check(kernels, given, top_k, activation="gelu_tanh"):
    found = kernels.experts(*given, top_k=top_k, activation=activation)
    assert_rows_close(found, one_token_at_a_time(*given, top_k, activation), given[0].dtype)
    return found


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "count", "top_k", "activation"),
    [
        (1, 8, 6, 1, 1, "gelu_tanh"),
        (3, 32, 16, 16, 2, "gelu_tanh"),  # most experts get no token
        slow(3, 32, 16, 128, 8, "gelu_tanh"),
        (256, 128, 64, 2, 2, "silu"),  # every block is exactly full
        (290, 300, 88, 5, 3, "gelu_tanh"),
    ],
)
def test_experts(kernels, device, dtype, tokens, hidden, inner, count, top_k, activation):
    check(kernels, expert_inputs(device, dtype, tokens, hidden, inner, count), top_k, activation)


@pytest.mark.parametrize("favourite", [0, 3, 5])
def test_one_expert_takes_every_token(kernels, device, dtype, favourite):
    given = expert_inputs(device, dtype, 257, 24, 20, 6)
    given[1][:, favourite] = 200
    check(kernels, given, top_k=1)


def test_ties_go_to_the_lower_expert_and_runs_repeat_exactly(kernels, device, dtype):
    given = expert_inputs(device, dtype, 60, 24, 20, 6)
    given[1].round_()
    assert torch.equal(check(kernels, given, top_k=3), check(kernels, given, top_k=3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, from the interpreter
def test_a_nan_token_spoils_only_itself(kernels, device, dtype):
    given = expert_inputs(device, dtype, 9, 24, 20, 6)
    wanted = one_token_at_a_time(*given, 2, "silu")
    given[0][0] = given[1][0] = torch.nan
    found = kernels.experts(*given, top_k=2, activation="silu")
    assert found[0].isnan().all()
    assert_rows_close(found[1:], wanted[1:], dtype)
