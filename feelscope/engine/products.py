"""Matrix products with the weights, through whichever of torch's libraries is fastest."""

import torch
from torch import Tensor

# torch sends float32 products to MKL. That is the faster on Intel, but leaves AVX-512 unused on
# AMD, where oneDNN wins. Only AMD has SSE4a.
_ONEDNN = all(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_f", "sse4a"))


def for_product(weight: Tensor) -> Tensor:
    """An [out, in] matrix as [in, out], in the memory order that its library multiplies fastest."""
    return weight.T.contiguous() if _float32_on_cpu(weight) else weight.T


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [T, in] @ weight [in, out] + bias."""
    if _ONEDNN and _float32_on_cpu(weight):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight.T, bias, "none", [], "")
        return result
    return torch.nn.functional.linear(x, weight.T, bias)


def _float32_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32
