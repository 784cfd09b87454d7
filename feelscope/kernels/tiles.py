"""Tile sizes for each kind of GPU, fixed ahead of time so that no job waits for a tuner.

The sizes are ones that compile without spilling registers and fit in shared memory. The interpreter
pays for each operation rather than each element, so it gets large ones.
"""

from typing import NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# Fused multiply-adds, asked for outright: Triton 3.9 warns that they will cease to be the default.
_FUSED = {"enable_fp_fusion": True}


class Tile(NamedTuple):
    """A program makes rows × columns of a result, taking `step` of the summed axis at a time."""

    rows: int
    columns: int
    step: int
    warps: int = 4
    stages: int = 2

    @property
    def options(self) -> dict[str, int]:
        """As keyword arguments of a launch."""
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "STEP": self.step}
        return sizes | _FUSED | {"num_warps": self.warps, "num_stages": self.stages}


# By padded head dim. Rows are queries and a step is keys. Where columns are fewer than the head
# dim, several programs share a head: each repeats the scores, and keeps a part of the values.
_ATTENTION = {
    "sm_90": {
        64: Tile(128, 64, 64, 8, 3),
        128: Tile(128, 128, 64, 8, 3),
        256: Tile(128, 256, 32, 8, 3),
        512: Tile(128, 256, 32, 8, 2),
    },
    "sm_100": {
        64: Tile(128, 64, 64, 8, 3),
        128: Tile(128, 128, 64, 8, 3),
        256: Tile(128, 256, 32, 8, 3),
        512: Tile(128, 256, 32, 8, 2),
    },
    "other": {
        64: Tile(64, 64, 64),
        128: Tile(64, 128, 32),
        256: Tile(64, 128, 32),
        512: Tile(32, 128, 16),
    },
    "float32": {
        64: Tile(32, 64, 16, 4, 1),
        128: Tile(16, 128, 16, 4, 1),
        256: Tile(16, 256, 16, 8, 1),
        512: Tile(16, 256, 16, 8, 1),
    },
    "interpreter": {dim: Tile(256, dim, 256) for dim in (64, 128, 256, 512)},
}

# The gate|up product and the down product, which must agree on rows.
_EXPERTS = {
    "sm_90": (Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 3)),
    "sm_100": (Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 3)),
    "other": (Tile(64, 128, 32, 4, 3), Tile(64, 128, 32, 4, 3)),
    "float32": (Tile(64, 64, 16), Tile(64, 64, 16)),
    "interpreter": (Tile(128, 128, 64), Tile(128, 128, 64)),
}

POOL = Tile(1, 1024, 64) if INTERPRETED else Tile(1, 128, 32)
PROJECT = Tile(128, 128, 512) if INTERPRETED else Tile(32, 64, 16)


def attention_tile(dim: int, dtype: torch.dtype) -> Tile:
    """The tile for a head dim that is a power of two, from 16 to 512."""
    tile = _ATTENTION[_table(dtype)][max(dim, 64)]
    return tile._replace(columns=min(tile.columns, dim))


def expert_tiles(dtype: torch.dtype) -> tuple[Tile, Tile]:
    return _EXPERTS[_table(dtype)]


def row_options(width: int) -> dict[str, int]:
    """Launch arguments for a memory-bound kernel whose programs take whole rows of this width."""
    columns = triton.next_power_of_2(width)
    rows = max(1, (2**16 if INTERPRETED else 2048) // columns)
    warps = min(16, max(4, columns // 512))
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": warps} | _FUSED


def _table(dtype: torch.dtype) -> str:
    if INTERPRETED:
        return "interpreter"
    if dtype == torch.float32:  # no tensor cores, so the architecture hardly matters
        return "float32"
    architecture = triton.runtime.driver.active.get_current_target().arch
    return {90: "sm_90", 100: "sm_100", 103: "sm_100"}.get(architecture, "other")
