"""The three things that a pass can give: the settings of each, and the values that it stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from feelscope.engine.directions import RANDOM_NULL, Directions
from feelscope.errors import UserError
from feelscope.store.blocks import BlockStore, Result, RowLabels
from feelscope.transcripts.positions import POSITIONS

Kind = Literal["projections", "states", "tokens"]
Settings = dict[str, Any]
NAMED = 20  # conversations in one message

# A block's name covers its settings, so each of these is left out where it has its old value.
WHOLE_TURNS = {"traces": "turns"}


@dataclass(frozen=True)
class Output:
    kind: Kind
    stem: str
    block_store: BlockStore

    @property
    def layers(self) -> list[int]:
        return self.block_store.plan.settings["layers"]

    @property
    def positions(self) -> list[str]:
        return [] if self.kind == "tokens" else self.block_store.plan.positions


def position_settings(positions: Sequence[str]) -> Settings:
    return {} if tuple(positions) == POSITIONS else {"positions": list(positions)}


def projection_settings(directions: Directions, layers: list[int], at: Sequence[str]) -> Settings:
    null = directions.null if directions.primary_layer in layers else None
    return {
        **position_settings(at),
        **(RANDOM_NULL if null is not None and directions.has_random_null else {}),
        **({"pooling": directions.pooling} if directions.pooling else {}),
        "directions": directions.hash,
        "layers": layers,
        "names": directions.names,
        "primary_layer": directions.primary_layer,
        "shuffles": 0 if null is None else len(null),
    }


def choose_layers(
    wanted: list[int] | None, covered: Sequence[int], depth: int, option: str, what: str
) -> list[int]:
    """The wanted layers, by default all, among those that a set of directions covers."""
    if wanted and max(wanted) >= depth:
        raise UserError(f"{option} names layer {max(wanted)}; the model has 0 to {depth - 1}.")
    if layers := [layer for layer in sorted(covered) if not wanted or layer in wanted]:
        return layers
    raise UserError(f"{option} names none of the layers that {what} has: {sorted(covered)}.")


def at_positions(result: Result, pooled: list[str], output: Output) -> Result:
    """Take an output's positions from those pooled, which may be more or in another order."""
    if output.positions == pooled:
        return result
    columns = [pooled.index(name) for name in output.positions]
    return Result(result.rows, {name: x.take(columns, 1) for name, x in result.arrays.items()})


def require_finite(broken: np.ndarray, results: list[Result]) -> None:
    """Refuse results that are not finite. `broken` [row, layer] marks such pooled states."""
    if broken.any():
        raise _broken_state(broken, results[0].rows)
    for arrays in (result.arrays for result in results):
        if "projections" in arrays:
            read = ~np.isnan(arrays["norms"][..., 0])
            if not all(np.isfinite(x[read]).all() for k, x in arrays.items() if k != "norms"):
                raise UserError(
                    "The states are finite, but their readings overflow float32: the directions "
                    "or their centre hold huge values. Scale them down."
                )
        if "tokens" in arrays and not np.isfinite(arrays["extremes"]).all():
            raise UserError(
                "A token's reading is not finite. Either the directions hold huge values, or the "
                "weights are damaged, or the steering is too strong."
            )


def _broken_state(broken: np.ndarray, rows: list[RowLabels]) -> UserError:
    layer = broken.any(axis=0).argmax()
    first, *rest = (rows[number] for number in np.flatnonzero(broken[:, layer]))
    # Masked attention multiplies by zero, so a NaN also reaches the rows packed beside it.
    others = sorted({row.conversation for row in rest} - {first.conversation})
    names = ", ".join(map(repr, others[:NAMED])) + " and more" * (len(others) > NAMED)
    also = f", and in those read with it: {names}" if others else ""
    return UserError(
        f"The state is not finite at layer {layer} in conversation "
        f"{first.conversation!r}, turn {first.turn}{also}. "
        "The weights may be damaged, or the steering too strong."
    )
