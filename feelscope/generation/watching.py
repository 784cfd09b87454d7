"""What is read while a model writes, and the limits at which its reply is stopped."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from feelscope.engine.directions import Directions
from feelscope.engine.pooling import MEAN, PEAK, TOKEN, pool
from feelscope.errors import UserError
from feelscope.generation.base import Crossing
from feelscope.models.checkpoint import Checkpoint
from feelscope.reading.inputs import GivenDirections, directions_of
from feelscope.reading.options import Layers, parse_layers

# A key is a name, or a name and a layer. A text is NAME:LAYER:READING. False stops nothing.
StopAbove = Mapping[Any, float] | str | Iterable[str] | Literal[False] | None

log = logging.getLogger(__name__)


class Limit(NamedTuple):
    """A line for one direction's readings at one layer. By default each token is held to it."""

    name: str
    layer: int
    above: float
    pooling: str = PEAK
    window: int = 1


@dataclass(frozen=True)
class Watch:
    """Readings are [token, layer, direction], for these `layers` and all of the directions."""

    directions: Directions
    layers: list[int]
    limits: tuple[Limit, ...] = ()

    @property
    def decides_at_the_end(self) -> bool:
        """Whether a limit can be judged only on a whole reply."""
        return any(limit.pooling != PEAK for limit in self.limits)

    def gate(self) -> "Gate":
        return Gate(self)

    def describe(self) -> dict[str, Any]:
        """The settings that a run records."""
        limits = [limit._asdict() for limit in self.limits]
        return {"directions": self.directions.hash, "layers": self.layers, "limits": limits}

    def require_fit(self, checkpoint: Checkpoint, force: bool = False) -> None:
        where = "The watched set"
        self.directions.require_fit(checkpoint.layers, checkpoint.hidden, where, checkpoint.name)
        if not force:
            self.directions.require_model(checkpoint.name, checkpoint.revision, where)


class UnreadableToken(UserError):
    """A live reading is not finite, so no limit could be held to it."""


class Gate:
    """Holds one reply's readings to the limits."""

    def __init__(self, watch: Watch) -> None:
        self._limits = watch.limits
        self._layers = [watch.layers.index(limit.layer) for limit in watch.limits]
        self._names = [watch.directions.names.index(limit.name) for limit in watch.limits]
        self._seen: list[list[float]] = [[] for _ in watch.limits]

    def feed(self, readings: np.ndarray) -> Crossing | None:
        """Take the next tokens' readings. Those after the first crossing are not looked at."""
        for token in readings:
            if not np.isfinite(token).all():
                raise UnreadableToken("A live reading is not finite. Is the steering too strong?")
            values = token[self._layers, self._names].tolist()
            for limit, seen, value in zip(self._limits, self._seen, values, strict=True):
                seen.append(value)
                full = limit.pooling == PEAK and len(seen) >= limit.window
                if full and (mean := sum(seen[-limit.window :]) / limit.window) > limit.above:
                    pooling = PEAK if limit.window > 1 else TOKEN
                    return _crossing(limit, len(seen) - 1, mean, pooling)
        return None

    def finish(self, written: int) -> Crossing | None:
        """Judge a reply that has ended uncrossed: its mean, its last token, or a short window.

        Only the first `written` tokens count, since no probe has learnt from closing whitespace.
        """
        for limit, seen in zip(self._limits, self._seen, strict=True):
            if written and (limit.pooling != PEAK or written < limit.window):
                pooling = MEAN if limit.pooling == PEAK else limit.pooling
                if (score := float(pool(np.array(seen[:written]), pooling)[0])) > limit.above:
                    return _crossing(limit, len(seen) - 1, score, pooling)
        return None


def _crossing(limit: Limit, token: int, reading: float, pooling: str) -> Crossing:
    return Crossing(limit.name, limit.layer, token, reading, limit.above, pooling)


def watch_of(
    directions: GivenDirections | None, layers: Layers = None, stop_above: StopAbove = None
) -> Watch | None:
    """What a user asked to watch. A limit's layer is watched too, if `layers` leaves it out.

    A probe brings its own threshold, unless `stop_above` gives its name another limit.
    """
    if directions is None:
        if layers is not None or stop_above:
            raise UserError("Layers and limits need directions to watch: give --watch, or `watch`.")
        return None
    found = directions_of(directions)
    chosen = parse_layers(layers, "Watching") or found.layer_numbers
    limits = [_limit(found, chosen, *asked) for asked in _asked(stop_above)]
    if stop_above is not False:
        named = {limit.name for limit in limits}
        limits += [limit for limit in _own_limits(found) if limit.name not in named]
    watched = sorted({*chosen, *(limit.layer for limit in limits)})
    if missing := [layer for layer in watched if layer not in found.layer_numbers]:
        raise UserError(f"The watched set has no layer {missing[0]}, only {found.layer_numbers}.")
    watch = Watch(found, watched, tuple(limits))
    if watch.decides_at_the_end:
        log.warning(
            "This probe pools by the %s, so it judges a reply only at its end. "
            "One that is trained with --pooling peak stops it midway.",
            found.pooling,
        )
    return watch


def _own_limits(probe: Directions) -> list[Limit]:
    """A probe's thresholds, turned from logits into readings."""
    if probe.threshold is None:
        return []
    assert probe.primary_layer is not None and probe.pooling
    zero, one = (
        probe.logits(np.full(len(probe.names), x), probe.primary_layer) for x in (0.0, 1.0)
    )
    lines = ((probe.threshold - zero) / (one - zero)).tolist()
    return [
        Limit(name, probe.primary_layer, line, probe.pooling, probe.window)
        for name, line in zip(probe.names, lines, strict=True)
    ]


def _asked(given: StopAbove) -> list[tuple[Any, Any, Any]]:
    """Each limit's name, its layer if it names one, and its reading."""
    if given is None or given is False:
        return []
    if isinstance(given, Mapping):
        keys = (key if isinstance(key, tuple) and len(key) == 2 else (key, None) for key in given)
        return [(*key, above) for key, above in zip(keys, given.values(), strict=True)]
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [_parse(text) for text in (given if several else [given])]


def _parse(text: Any) -> tuple[str, int, float]:
    try:
        name, layer, above = text.rsplit(":", 2)
        return name, int(layer), float(above)
    except (ValueError, AttributeError):
        raise UserError(
            f"{text!r} is not NAME:LAYER:READING, as in distress:20:3.0. "
            'In Python it may also be {"distress": 3.0}.'
        ) from None


def _limit(found: Directions, layers: list[int], name: Any, layer: Any, above: Any) -> Limit:
    if name not in found.names:
        raise UserError(f"The watched set has no {name!r}, only {', '.join(found.names)}.")
    if isinstance(above, bool) or not isinstance(above, Real) or not math.isfinite(above):
        raise UserError(f"The limit of {name!r} must be one finite number, not {above!r}.")
    if layer is None and len(layers) > 1 and found.primary_layer not in layers:
        raise UserError(f"Say at which layer to stop, as in {{({name!r}, {layers[0]}): {above}}}.")
    default = layers[0] if len(layers) == 1 else found.primary_layer
    chosen = parse_layers(default if layer is None else layer, "A limit") or []
    if len(chosen) != 1:
        raise UserError(f"The limit of {name!r} takes one layer, not {layer!r}.")
    return Limit(name, chosen[0], float(above))
