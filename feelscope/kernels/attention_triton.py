"""Flash attention over a forest: a program takes one head of a block of queries."""

# Triton reads annotations as kernel types, so kernels carry none but constexpr.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl
from torch import Tensor

from feelscope.kernels.blocks import plan_blocks
from feelscope.kernels.common_triton import dot, loaded_range, row_stride, span
from feelscope.kernels.mask import ForestMask
from feelscope.kernels.tiles import attention_tile


@triton.jit
def _load(Head, stride, token, column, DIM: tl.constexpr):
    """[token, column] of one head, with zeros in the columns that pad it to a power of two."""
    return tl.load(Head + token[:, None] * stride + column[None, :], column[None, :] < DIM, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _attention(
    Q, K, V, Out, Keys, Bounds, Depth, End, q_stride, k_stride, v_stride, tokens, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs read the same keys, and so find them in the L2 cache. Late blocks, which
    # see the most keys, start first.
    parts = (DIM + COLUMNS - 1) // COLUMNS
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    block = program // (parts * HEADS)
    head = program // parts % HEADS
    column = program % parts * COLUMNS + tl.arange(0, COLUMNS)
    K += head // GROUP * DIM
    V += head // GROUP * DIM

    # Rows past the pack's end stand in for its last token, so every row sees at least one key.
    i = tl.minimum(block * ROWS + tl.arange(0, ROWS), tokens - 1)
    q = _load(Q + head * DIM, q_stride, i.to(tl.int64), tl.arange(0, PADDED), DIM)

    # The peak starts finite: a row may see nothing in its first blocks, and inf - inf is NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for whole in tl.static_range(2):  # two loops: blocks seen in part, then blocks seen whole
        first = tl.load(Bounds + 2 * block + whole)
        last = tl.load(Bounds + 2 * block + whole + 1)
        if not whole:
            # The diagonal is always among these. Unless it knows that the first loop runs, ptxas
            # makes each of Hopper's matrix instructions wait for the one before.
            tl.assume(first < last)
        # Each index is read a turn early, so that the compiler can prefetch the keys it names.
        upcoming = tl.load(Keys + first)
        for visit in loaded_range(first, last):
            j = upcoming * STEP + tl.arange(0, STEP)
            upcoming = tl.load(Keys + visit + 1)
            token = (j if whole else tl.minimum(j, tokens - 1)).to(tl.int64)
            k = _load(K, k_stride, token, tl.arange(0, PADDED), DIM)
            scores = dot(q, tl.trans(k), tl.zeros([ROWS, STEP], tl.float32))
            if not whole:
                visible = (j[None, :] <= i[:, None]) & (i[:, None] < tl.load(End + j)[None, :])
                if WINDOW is not None:
                    horizon = tl.load(Depth + i) - WINDOW
                    visible &= horizon[:, None] < tl.load(Depth + j)[None, :]
                scores = tl.where(visible, scores, float("-inf"))
            # Scaled this late, which needs a positive scale, a score costs one multiply-add.
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - higher[:, None])
            fade = tl.exp2(peak - higher)
            peak = higher
            mass = mass * fade + tl.sum(weights, 1)
            v = _load(V, v_stride, token, column, DIM)
            total = dot(weights.to(v.dtype), v, total * fade[:, None])

    row = span(block, ROWS)[:, None]
    result = (total / mass[:, None]).to(Out.dtype.element_ty)
    inside = (row < tokens) & (column[None, :] < DIM)
    tl.store(Out + (row * HEADS + head) * DIM + column[None, :], result, inside)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: ForestMask, *, window: int | None, scale: float
) -> Tensor:
    tokens, heads, dim = q.shape
    padded = max(16, triton.next_power_of_2(dim))
    tile = attention_tile(padded, q.dtype)
    plan = mask.plan(plan_blocks, window, tile.rows, tile.step)
    out = q.new_empty(tokens, heads * dim)
    programs = triton.cdiv(tokens, tile.rows) * heads * triton.cdiv(dim, tile.columns)
    _attention[(programs,)](
        q, k, v, out, plan.keys, plan.bounds, plan.depth, plan.end,
        row_stride(q), row_stride(k), row_stride(v), tokens, scale * math.log2(math.e),
        heads, heads // k.shape[1], dim, padded, window, **tile.options,
    )  # fmt: skip
    return out
