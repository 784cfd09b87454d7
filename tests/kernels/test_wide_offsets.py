"""Rows more than 2**31 elements from the start, which a 32-bit offset would miss.

On a CPU the gaps between rows are never touched, so they take no memory. The rows sit in the upper
half of the buffer: an offset that wraps lands in the lower half, and fails instead of crashing.
"""

import mmap
from dataclasses import replace

import pytest
import torch

from feelscope.kernels.cases import Heads, Shape, branching_forest, cases
from feelscope.kernels.registry import load_kernels

STRIDE = 2**30 + 2**16  # fits in 32 bits, though twice it does not
SHAPE = Shape(
    hidden=32,
    mlp=32,
    attention=(Heads(heads=1, kv_heads=1, dim=16, norm_v=True),),
    experts=3,
    expert_width=16,
    top_k=3,
)
# Each kernel's arguments that are addressed by a stride.
STRIDED = {
    "norm": [0],
    "add_norm": [0, 1],
    "gated": [0],
    "qk_rope": [0],
    "attention": [0, 1, 2],
    "experts": [0, 1, 3, 4],
    "pool": [0],
    "project": [0],
    "trace": [0, 4],
}


@pytest.fixture
def buffer(device):
    size = 2**31 + 2 * STRIDE + 2**16
    if device.type == "cuda":
        if torch.cuda.mem_get_info()[0] < 4 * size + 2**30:
            pytest.skip("needs 17 GiB of free GPU memory")
        return torch.zeros(size, device=device)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's value; named from Python 3.13
    memory = mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE | no_reserve)
    return torch.frombuffer(memory, dtype=torch.float32)


def three_rows(kernel, device):
    mask = branching_forest(3, device)
    case = next(case for case in cases(SHAPE, mask, torch.float32) if case.kernel == kernel)
    if kernel == "project":
        return replace(case, args=(case.args[0][[0, 1, 0]], *case.args[1:]))
    if kernel == "pool":  # the farthest row both starts a reading and ends one
        return replace(case, args=(case.args[0], case.args[1][[2, 0, 2]], case.args[2]))
    return case


def test_rows_far_apart_give_the_same_result(device, buffer):
    """One test, so that parallel test workers do not each take 17 GiB of one GPU."""
    kernels = load_kernels("triton")
    for kernel, places in STRIDED.items():
        near, args = three_rows(kernel, device), list(three_rows(kernel, device).args)
        for place in places:
            x = args[place]
            far = buffer.as_strided(x.shape, (STRIDE, *x.stride()[1:]), 2**31 + 4096 * place)
            args[place] = far.copy_(x)

        # The arguments too, for whatever was written in place.
        found = [replace(near, args=args).run(kernels), *(args[place] for place in places)]
        wanted = [near.run(kernels), *(near.args[place] for place in places)]
        torch.testing.assert_close({kernel: found}, {kernel: wanted})
