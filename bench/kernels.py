"""Each Triton kernel against its torch reference, at the real Gemma shapes."""

from feelscope.kernels.cases import Heads, Shape


def _gemma3(heads: int, kv_heads: int, dim: int) -> tuple[Heads, ...]:
    return tuple(Heads(heads=heads, kv_heads=kv_heads, dim=dim, window=w) for w in (1024, None))


def _gemma4(heads: int, kv_heads: int, global_kv_heads: int) -> tuple[Heads, ...]:
    return (
        Heads(heads=heads, kv_heads=kv_heads, dim=256, window=1024, norm_v=True),
        Heads(heads=heads, kv_heads=global_kv_heads, dim=512, norm_v=True, v_is_k=True),
    )


SHAPES = {
    "gemma-3-12b": Shape(hidden=3840, mlp=15360, attention=_gemma3(16, 8, 256)),
    "gemma-3-27b": Shape(hidden=5376, mlp=21504, attention=_gemma3(32, 16, 128)),
    "gemma-4-31b": Shape(hidden=5376, mlp=21504, attention=_gemma4(32, 16, 4)),
    "gemma-4-26b-a4b": Shape(
        hidden=2816, mlp=2112, attention=_gemma4(16, 8, 2), experts=128, expert_width=704, top_k=8
    ),
}
