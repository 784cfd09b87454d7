import pytest
import torch


# Both, on a CPU too: the torch kernels run there in bfloat16, and the Triton kernels widen every
# value before they compute, which is the one use of bfloat16 that the interpreter gets right.
@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)
