"""Pooling states and projecting them onto directions, in float32 throughout."""

# Triton reads annotations as kernel types, so kernels carry none but constexpr.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from feelscope.kernels.common_triton import dot, loaded_range, row_stride, span
from feelscope.kernels.tiles import POOL, PROJECT


@triton.jit(do_not_specialize_on_alignment=["Index", "Offsets"])
def _pool(
    States, Index, Offsets, Out, stride,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tl.static_assert(ROWS == 1, "a program takes one reading")
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    reading = (tl.program_id(0) // across).to(tl.int64)
    column = span(tl.program_id(0) % across, COLUMNS)
    start, stop = tl.load(Offsets + reading), tl.load(Offsets + reading + 1)
    row = tl.load(Index + start).to(tl.int64)
    first = tl.load(States + row * stride + column, column < WIDTH, 0.0).to(tl.float32)
    total = tl.zeros([STEP, COLUMNS], tl.float32)
    for done in loaded_range(start + 1, stop, STEP):
        place = done + tl.arange(0, STEP)
        rows = tl.load(Index + place, place < stop, 0).to(tl.int64)
        inside = (place < stop)[:, None] & (column < WIDTH)[None, :]
        states = tl.load(States + rows[:, None] * stride + column[None, :], inside, 0.0)
        total += tl.where(inside, states.to(tl.float32) - first[None, :], 0.0)
    mean = first + tl.sum(total, 0) / (stop - start).to(tl.float32)
    tl.store(Out + reading * WIDTH + column, mean, column < WIDTH)


@triton.jit(do_not_specialize=["readings", "count"])
def _project(
    Pooled, Center, Directions, Out, pooled_stride, direction_stride, readings, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    across = (count + COLUMNS - 1) // COLUMNS
    row = span(tl.program_id(0) // across, ROWS)[:, None]
    column = span(tl.program_id(0) % across, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, WIDTH, STEP):
        inner = done + tl.arange(0, STEP)
        along, down = inner[None, :], inner[:, None]
        pooled = tl.load(
            Pooled + row * pooled_stride + along, (row < readings) & (along < WIDTH), 0.0
        )
        center = tl.load(Center + along, along < WIDTH, 0.0)
        inside = (column < count) & (down < WIDTH)
        directions = tl.load(Directions + column * direction_stride + down, inside, 0.0)
        total = dot(pooled - center, directions, total)
    tl.store(Out + row * count + column, total, (row < readings) & (column < count))


def pool(states: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    readings, width = len(offsets) - 1, states.shape[1]
    out = states.new_empty(readings, width, dtype=torch.float32)
    _pool[(readings * triton.cdiv(width, POOL.columns),)](
        states, index.contiguous(), offsets.contiguous(), out, row_stride(states), width,
        **POOL.options,
    )  # fmt: skip
    return out


def project(pooled: Tensor, center: Tensor, directions: Tensor) -> Tensor:
    (readings, width), count = pooled.shape, len(directions)
    directions = directions.contiguous()
    out = pooled.new_empty(readings, count)
    _project[(triton.cdiv(readings, PROJECT.rows) * triton.cdiv(count, PROJECT.columns),)](
        pooled, center.contiguous(), directions, out, row_stride(pooled), row_stride(directions),
        readings, count, width, **PROJECT.options,
    )  # fmt: skip
    return out
