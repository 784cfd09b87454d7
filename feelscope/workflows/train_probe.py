"""`feelscope probe train`, and the work of `reader.probe`."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feelscope.analysis.loading.labelled import GivenColumn, Labelled
from feelscope.directions.probing import training
from feelscope.directions.probing.examples import Examples
from feelscope.engine.directions import Directions
from feelscope.engine.options import Loading
from feelscope.engine.pooling import LAST, MEAN, PEAK, POOLINGS
from feelscope.errors import UserError
from feelscope.files import Paths, as_path, as_paths
from feelscope.keywords import keywords_of
from feelscope.reading.inputs import Inputs, source_of
from feelscope.reading.on_demand import ReaderOnDemand
from feelscope.reading.options import Layers, parse_layers
from feelscope.reading.outputs import choose_layers
from feelscope.reading.scoring import LONGEST, ScoredReply, peaks_of, score_replies
from feelscope.reading.source import Source
from feelscope.reading.written_states import (
    StoredReply,
    find_stored,
    states_of,
    store_anew,
    was_read,
)
from feelscope.settings import require_same
from feelscope.transcripts.parsing import describe_left_out
from feelscope.workflows.monitor import Monitor, require_room

NO_PEAK = "Kept states cannot give the peak, so it was not tried. --pooling peak reads the tokens."
SHOWN = ["method", "layer", "auroc", "low", "high", "recall", "accuracy", "source"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProbeOptions:
    label: GivenColumn
    group: GivenColumn | None
    control: Inputs | None
    fpr: float
    pooling: str | Iterable[str] | None
    layers: Layers
    seed: int

    @property
    def poolings(self) -> list[str]:
        """Those that were asked for, if any were."""
        given = self.pooling.split(",") if isinstance(self.pooling, str) else self.pooling or ()
        return sorted({str(x).strip() for x in given}, reverse=True)


@keywords_of(Loading, without=["label"])
def train_probe(
    sources: Paths,
    label: str,
    *,
    out: str | Path,
    group: str | None = None,
    control: Inputs | None = None,
    fpr: float = 0.01,
    pooling: str | Iterable[str] | None = None,
    layers: Layers = None,
    seed: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> Monitor:
    """Train a probe on the labelled replies of runs or files, test it, and save it as `out`. The
    arguments are the command's options. `reader.probe` does the same for lists, and writes nothing.
    """
    asked = ProbeOptions(label, group, control, fpr, pooling, layers, seed)
    out, paths = as_path(out, "`out`").expanduser(), as_paths(sources)
    if not paths or not isinstance(label, str):
        raise UserError("Give at least one source, and the name of its `label`.")
    Directions.require_replaceable(out)
    require_room(out)
    work = ProbeJob([Source(path) for path in paths], asked, options)
    if out.exists() and not overwrite:
        require_same(Directions.load(out).metadata, work.settings, out)
    out.parent.mkdir(parents=True, exist_ok=True)
    probe = work.run(out.parent)
    probe.save(out)
    return probe


class ProbeJob:
    """One probe's training. Making it checks the labels and the options, and loads no weights."""

    def __init__(self, sources: list[Source], asked: ProbeOptions, loading: dict[str, Any]) -> None:
        training.check_settings(asked.poolings, asked.fpr, asked.seed)
        self._sources, self._asked = sources, asked
        self._control = None if asked.control is None else source_of(asked.control)
        self._labelled = Labelled(sources, asked.label, asked.group)
        self._examples(self._labelled.table.text.str.len() + 1)  # for its refusals
        self._controls = self._labelled.unseen_in(self._control) if self._control else {}
        self._reader = ReaderOnDemand(loading, sources)
        self._kept = [self._reader.kept(source) for source in sources]
        self._layers = self._choose_layers()
        self.settings = {
            "method": "probe",
            "label": self._labelled.name,
            "group": self._labelled.held_out,
            "sources": ", ".join(source.name for source in sources),
            "control": self._control.name if self._control else "",
            "fpr": str(asked.fpr),
            "poolings": ",".join(asked.poolings),
            "seed": str(asked.seed),
            "model": self._reader.described.location,
        }

    def run(self, scratch: Path | None = None) -> Monitor:
        """States that were not kept go to a folder inside `scratch`, which is then removed."""
        asked = self._asked
        with tempfile.TemporaryDirectory(prefix=".feelscope-states-", dir=scratch) as folder:
            stored, all_kept = self._store(Path(folder))
            self._labelled.keep(map(was_read, (x.row for x in stored)), "that could not be read")
            stored = [x for x in stored if was_read(x.row)]
            examples = self._examples([x.row.reply_tokens for x in stored])
            poolings = asked.poolings or [PEAK] * (not all_kept) + [MEAN, LAST]
            has_first = all(0 in x.store.plan.settings["layers"] for x in stored)
            how: dict[str, Any] = {"poolings": poolings, "fpr": asked.fpr, "seed": asked.seed}
            how |= {"peaks": self._peaks, "first_layer": 0 if has_first else None}
            trained = training.train_probe(
                examples, partial(states_of, stored), self._layers, **how
            )
        rows = [x.row for x in stored]
        if self._control:
            scored = self._score_control(self._control, trained.directions)
            groups = [self._controls[x.row[:2]] for x in scored]
            trained = trained.with_control(np.array([x.logits for x in scored]), groups)
            rows = [x.row for x in scored] if trained.directions.pooling == PEAK else rows
        notes = [NO_PEAK] * (all_kept and not asked.poolings)
        longest = {LONGEST: str(max((row.reply_tokens for row in rows), default=0))}
        found = replace(trained.directions, metadata=self.settings | self._reader.facts() | longest)
        return Monitor(
            **{field.name: getattr(found, field.name) for field in fields(found)},
            summary=self._summary(trained, notes),
            scores=trained.table,
            held_out=self._held_out(trained, examples),
        )

    def _examples(self, lengths: Sequence[int]) -> Examples:
        table, names = self._labelled.table, [str(source.path) for source in self._sources]
        sources = [names[n] for n in table.source] if names[1:] else None
        given = table.label, table.group, table.text, lengths
        try:
            return Examples(*given, sources, self._labelled.name, table.context)
        except UserError as error:
            if table.label.nunique() < 2:
                raise
            grouped = f"The groups here go by {self._labelled.held_out}, and --group changes that."
            raise UserError(f"{error} {grouped}") from None

    def _choose_layers(self) -> list[int]:
        """By default they are those at which every source has kept states, or else all."""
        depth = self._reader.described.model_layers
        if wanted := parse_layers(self._asked.layers, "--layers"):
            return choose_layers(wanted, range(depth), depth, "--layers", "the model")
        kept = ({n for x in stores for n in x.plan.settings["layers"]} for stores in self._kept)
        return sorted(set.intersection(*kept)) or list(range(depth))

    def _store(self, folder: Path) -> tuple[list[StoredReply], bool]:
        """Where each labelled reply's states are, and whether all of them had been kept."""
        replies, all_kept, layers = [], True, self._layers
        pooled = sorted({LAST if x == LAST else MEAN for x in self._asked.poolings or POOLINGS})
        for number, own in self._labelled.table.groupby("source"):
            source = self._sources[number]
            wanted = dict(zip(_places(own), own.plain, strict=True))
            found = find_stored(self._kept[number], source.digests, wanted, layers, pooled)
            if lacking := {place: x for place, x in wanted.items() if place not in found}:
                with_first, all_kept = sorted({0, *layers}), False
                found |= store_anew(self._reader, source, lacking, with_first, pooled, folder)
            replies += [found[place] for place in wanted]
        return replies, all_kept

    def _peaks(self, candidates: Directions) -> np.ndarray:
        log.info(
            "The model reads the replies again, for the peak. --pooling mean,last spares that."
        )
        parts = [
            peaks_of(candidates, self._sources[number], _places(own), self._reader)
            for number, own in self._labelled.table.groupby("source")
        ]
        return np.concatenate(parts)

    def _score_control(self, control: Source, probe: Directions) -> list[ScoredReply]:
        scored = []

        def take(reply: ScoredReply) -> None:
            if was_read(reply.row) and reply.row[:2] in self._controls:
                scored.append(reply._replace(passages=[]))

        score_replies(probe, control, self._reader, take)
        return scored

    def _held_out(self, trained: training.TrainedProbe, examples: Examples) -> pd.DataFrame:
        """A row for each reply and direction."""
        table, count = self._labelled.table, len(examples.names)
        paths = np.array([str(source.path) for source in self._sources])
        rows = table[["source", "conversation", "turn"]].assign(source=paths[table.source])
        rows = rows.assign(group=pd.factorize(table.group)[0]).loc[table.index.repeat(count)]
        columns = {"label": examples.targets, "probe": trained.scores} | trained.baseline_scores
        flat = {name: np.ravel(x) for name, x in columns.items()}
        return rows.reset_index(drop=True).assign(direction=examples.names * len(table), **flat)

    def _summary(self, trained: training.TrainedProbe, notes: list[str]) -> str:
        labelled, table = self._labelled, trained.table
        count, groups = len(labelled.table), labelled.table.group.nunique()
        account = f"It learnt from {count:,} replies, in {groups:,} groups by {labelled.held_out}."
        if left_out := describe_left_out(labelled.left_out):
            account += f" Replies that were left out, {left_out}."
        shown = table.loc[table.chosen | (table.method != "probe"), SHOWN].dropna(axis=1, how="all")
        cells = shown.map(lambda x: f"{x:.3f}" if isinstance(x, float) else str(x))
        cells = cells.assign(layer=shown.layer.astype(str)).where(shown.notna(), "")
        lines = [trained.sentence, "", cells.to_string(index=False), "", account]
        return "\n".join([*lines, *trained.notes, *notes])


def _places(table: pd.DataFrame) -> list[tuple[str, int]]:
    return list(zip(table.conversation, table.turn, strict=True))
