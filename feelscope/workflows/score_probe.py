"""`feelscope probe score`."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feelscope.csv_files import csv_writer
from feelscope.engine.directions import Directions
from feelscope.engine.options import Loading
from feelscope.engine.pooling import MEAN, PEAK
from feelscope.errors import UserError
from feelscope.files import as_path, exclusive
from feelscope.keywords import keywords_of
from feelscope.ownership import redrawn, require_drawable
from feelscope.reading.inputs import GivenDirections, Inputs, directions_of, source_of
from feelscope.reading.on_demand import ReaderOnDemand
from feelscope.reading.scoring import LONGEST, ScoredReply, score_replies

COLUMNS = ["conversation", "turn", "score", "flagged", "passage", "direction", "status"]
AT_ONCE = 4096  # rows that are held before they are written
LONGER = (
    "%s flagged replies are over twice as long as any that set the probe's threshold. A peak grows "
    "with length, so train the probe with a --control of replies as long as these."
)
DILUTED = (
    "%s unflagged replies are over twice as long as any that the probe learnt from, and its "
    "pooling would miss a short event in them. Train it with --pooling peak to find those."
)

log = logging.getLogger(__name__)


@keywords_of(Loading, without=["label"])
def score_probe(
    probe: GivenDirections,
    source: Inputs,
    *,
    out: str | Path,
    layer: int | None = None,
    pooling: str | None = None,
    threshold: float | None = None,
    force: bool = False,
    **options: Any,
) -> Path:
    """Score each reply with a probe, and write a row for each reply and direction to the CSV `out`.

    `source` is what `reader.read` takes. The model is by default the probe's, and is not loaded if
    kept states suffice. `layer`, `pooling` and `threshold` take the place of the probe's own.
    """
    found, out = _as_asked(directions_of(probe), layer, pooling, threshold), as_path(out, "`out`")
    if out.suffix.lower() != ".csv":
        raise UserError(f"--out must end in .csv, not {out.name!r}.")
    if isinstance(probe, str | Path) and out.resolve() == Path(f"{probe}.csv").resolve():
        raise UserError(f"{out} is the name of the probe's own table. Choose another --out.")
    scanned, kind = source_of(source), f"scores-{out.name}"
    require_drawable(out.parent, kind, [out.name])
    reader = ReaderOnDemand(options, [scanned], found.metadata)
    model = reader.described
    found.require_fit(model.model_layers, model.hidden, "The probe", model.model)
    if not force:
        found.require_model(model.location, model.revision, "The probe")
    with (
        exclusive(out),
        redrawn(out.parent, kind) as new,
        _scores_file(new / out.name, found) as take,
    ):
        score_replies(found, scanned, reader, take)
    return out


def _as_asked(
    found: Directions, layer: int | None, pooling: str | None, threshold: float | None
) -> Directions:
    """The set with a layer and a pooling. A threshold holds only for those that it was set at."""
    has, own = found.layer_numbers, (found.primary_layer, found.pooling)
    layer = next((x for x in (layer, own[0]) if x is not None), None if has[1:] else has[0])
    if layer not in has:
        raise UserError(f"Choose one of the probe's layers with --layer: {has}.")
    pooling = pooling or found.pooling or MEAN
    lines = found.threshold if (layer, pooling) == own else None
    if not found.pooling:
        log.info("The set has no pooling of its own, so each score is the %s over tokens.", pooling)
        if threshold is None and found.intercept is not None:
            log.warning("The probe has no threshold, so it flags a logit over 0, at no known rate.")
            threshold = 0
    if threshold is not None:
        if not isinstance(threshold, int | float | np.number) or not math.isfinite(threshold):
            raise UserError(f"--threshold must be a finite number, not {threshold!r}.")
        lines = np.full(len(found.names), threshold, np.float32)
    if lines is None:
        log.warning("The probe has no threshold here, so `flagged` is empty. --threshold sets one.")
    return replace(found, primary_layer=layer, pooling=pooling, threshold=lines)


@contextmanager
def _scores_file(path: Path, probe: Directions) -> Iterator[Callable[[ScoredReply], None]]:
    """Yield a function that takes each scored reply."""
    rows, counts = list[tuple[Any, ...]](), Counter[str]()
    longest, peak = probe.metadata.get(LONGEST, ""), probe.pooling == PEAK
    covered = 2 * int(longest) if longest.isdecimal() else math.inf

    def take(reply: ScoredReply) -> None:
        flags = _flags(probe, reply.logits)
        counts.update(all=1, flagged=any(flags), unread=bool(np.isnan(reply.logits).any()))
        doubtful = any(flags) if peak else not any(flags) and None not in flags
        counts["long"] += doubtful and reply.row.reply_tokens > covered
        for name, score, flag, passage in zip(
            probe.names, reply.logits, flags, reply.passages, strict=True
        ):
            shown = "" if flag is False else passage
            rows.append((*reply.row[:2], score, flag, shown, name, reply.row.status))
        if len(rows) >= AT_ONCE:
            write(pd.DataFrame(rows, columns=COLUMNS))
            rows.clear()

    with csv_writer(path) as write:
        yield take
        write(pd.DataFrame(rows, columns=COLUMNS))
    if probe.threshold is not None:
        log.info("Flagged %s of %s replies.", f"{counts['flagged']:,}", f"{counts['all']:,}")
    if long := counts["long"]:
        log.warning(LONGER if peak else DILUTED, f"{long:,}")
    if unread := counts["unread"]:
        log.warning("%s replies have no score. Their `status` says why.", f"{unread:,}")


def _flags(probe: Directions, logits: np.ndarray) -> list[bool | None]:
    """A reply that could not be read is not thereby cleared."""
    if probe.threshold is None or np.isnan(logits).any():
        return [None] * len(logits)
    return (logits > probe.threshold).tolist()
