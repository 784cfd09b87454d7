import pytest
import torch

from support.kernel_checks import assert_rows_close, both_paths, exact, rms, sampler


def rotate(x, angles):
    """As a product of complex numbers."""
    turned = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles)[:, None]
    return torch.cat([turned.real, turned.imag], dim=-1)


@both_paths
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "dim"),
    [(1, 1, 1, 2), (33, 9, 3, 64), (70, 4, 2, 12), (21, 8, 1, 512)],
)
@pytest.mark.parametrize(
    ("gains", "norm_v", "v_is_k"),
    [(False, False, False), (True, True, False), (True, True, True), (True, False, True)],
)
def test_qk_rope(kernels, device, dtype, tokens, heads, kv_heads, dim, gains, norm_v, v_is_k):
    normal = sampler(device, dtype)
    qkv = 2 * normal(tokens, (heads + kv_heads * (1 if v_is_k else 2)) * dim)
    angles = 3 * normal(tokens, dim // 2, dtype=torch.float32)
    q_gain, k_gain = normal(2, dim, dtype=torch.float32) if gains else (None, None)
    raw = exact(qkv).view(tokens, -1, dim)
    q, k, v = raw[:, :heads], raw[:, heads : heads + kv_heads], raw[:, -kv_heads:]
    if gains:
        q, k = rms(q, q_gain, 0.01), rms(k, k_gain, 0.01)
    wanted = rotate(q, exact(angles)), rotate(k, exact(angles)), rms(v, eps=0.01) if norm_v else v

    options = {"q_gain": q_gain, "k_gain": k_gain, "norm_v": norm_v, "eps": 0.01}
    found = kernels.qk_rope(
        qkv, angles.cos(), angles.sin(), heads=heads, kv_heads=kv_heads, **options
    )

    for part, wanted_part in zip(found, wanted, strict=True):
        assert_rows_close(part, wanted_part, dtype)
    assert found[0].data_ptr() == qkv.data_ptr()
