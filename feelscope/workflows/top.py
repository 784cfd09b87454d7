"""`feelscope top`: the passages that read highest along a direction."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from feelscope.analysis.loading.stale import rows_to_leave_out
from feelscope.directions.depth import choose_layer
from feelscope.engine.options import Loading
from feelscope.errors import UserError
from feelscope.files import as_path
from feelscope.keywords import keywords_of
from feelscope.models.identity import ModelId
from feelscope.store.hdf5 import stored_settings
from feelscope.store.run import Run
from feelscope.store.traces import Trace, read_turns, require_traces, trace_block_store
from feelscope.transcripts.positions import KINDS

if TYPE_CHECKING:
    from feelscope.reading.inputs import GivenDirections, Inputs

CONTEXT = 8  # tokens on each side


class Passage(NamedTuple):
    """A token's reading, and the text around it."""

    reading: float
    conversation: str
    turn: int
    kind: str
    before: str
    token: str
    after: str


class Highest:
    """Keeps the best `count` passages of all that it is shown.

    A passage stands for its neighbours, and one that many conversations share counts once.
    """

    def __init__(self, count: int, kinds: list[str], layer: int, direction: int) -> None:
        self._count, self._kinds = count, [KINDS.index(kind) for kind in kinds]
        self._layer, self._direction = layer, direction
        self.passages: list[Passage] = []

    def see(self, trace: Trace) -> None:
        readings = trace.values[:, trace.layers.index(self._layer), self._direction]
        floor = self.passages[-1].reading if len(self.passages) == self._count else -np.inf
        free, found = np.isin(trace.kinds, self._kinds) & (readings > floor), list[Passage]()
        while free.any() and len(found) < self._count:
            at = int(np.where(free, readings, -np.inf).argmax())
            free[max(0, at - CONTEXT) : at + CONTEXT + 1] = False
            found.append(_passage(trace, at, float(readings[at])))
        if found:
            best: dict[tuple[str, ...], Passage] = {}
            for passage in sorted(self.passages + found, key=lambda x: -x.reading):
                best.setdefault((passage.before, passage.token, passage.after), passage)
            self.passages = list(best.values())[: self._count]


def _passage(trace: Trace, at: int, reading: float) -> Passage:
    pieces = trace.pieces
    # A character that takes several tokens is written with the last of them.
    last = next((n for n in range(at, len(pieces)) if pieces[n]), at)
    before, after = pieces[max(0, at - CONTEXT) : at], pieces[last + 1 : last + 1 + CONTEXT]
    place = trace.conversation, trace.turn, KINDS[trace.kinds[at]]
    return Passage(reading, *place, "".join(before), pieces[last], "".join(after))


@keywords_of(Loading, without=["template", "max_tokens"])
def top(
    source: "Inputs",
    direction: str,
    *,
    directions: "GivenDirections | None" = None,
    layer: int | None = None,
    kind: str | None = None,
    n: int = 20,
    force: bool = False,
    **options: Any,
) -> list[Passage]:
    """The `n` passages that read highest along a direction, the highest first.

    With `directions`, the model reads the source now. Without, its stored traces are used.
    Markup is left out, unless it is the `kind` asked for. Each passage has `.reading`,
    `.conversation`, `.turn`, `.kind`, `.before`, `.token` and `.after`.
    """
    if kind not in (None, *KINDS):
        raise UserError(f"--kind is one of {', '.join(KINDS)}, not {kind!r}.")
    if not isinstance(n, int) or n < 1:
        raise UserError(f"-n must be 1 or more, not {n!r}.")
    kinds = [kind] if kind else [x for x in KINDS if x != "markup"]
    loading = Loading(**options)
    if directions is None:
        stored = source.folder if isinstance(source, Run) else source
        stored = as_path(stored, "Without `directions`, the source")
        return _from_stored(stored, direction, loading, layer, kinds, n)
    from feelscope.reading.in_memory import LoadedReader  # torch takes seconds to import
    from feelscope.reading.inputs import directions_of, source_of

    found, scanned = directions_of(directions), source_of(source)
    column = _column(found.names, direction, "The set")
    if not isinstance(reader := options.get("model"), LoadedReader):
        recorded = None if loading.model else scanned.run_settings.get("revision")
        checkpoint = replace(loading, model=loading.model or scanned.writer()).open(recorded)
        checkpoint.get_ready()
        reader = LoadedReader(checkpoint, loading.load(checkpoint), loading.dtype)
    layer = choose_layer(layer, found.layer_numbers, found.primary_layer, reader.layers, "The set")
    highest = Highest(n, kinds, layer, column)
    reader.each_trace(scanned, found, [layer], highest.see, force=force)
    return highest.passages


def _from_stored(
    source: Path, direction: str, asked: Loading, layer: int | None, kinds: list[str], n: int
) -> list[Passage]:
    found = [*sorted(source.glob("*.h5")), *Run(source).projections(), *Run(source).live()]
    files = [source] if source.suffix == ".h5" else found
    plans = {path: x.plan for path in files if (x := trace_block_store(path))}
    traced = {path: plan.settings for path, plan in plans.items()}
    if asked.revision and not asked.model:
        raise UserError("To choose among stored traces, --revision goes with --model.")
    if model := asked.model or asked.label:
        wanted = ModelId(str(model), asked.revision and asked.open().revision)
        readers = {k: ModelId(x["model"], x["revision"]) for k, x in traced.items()}
        same = {k: x for k, x in traced.items() if wanted.same_model(readers[k])}
        label = asked.label or str(model)
        labelled = {k: x for k, x in traced.items() if label in (k.parent.name, plans[k].label)}
        traced = labelled if asked.label else same or labelled
    if not traced:
        raise UserError(
            f"{source} has no stored traces{f' by {model}' if model else ''}. Pass --directions to "
            "read it now, or store some with `feelscope project --tokens LAYER`."
        )
    fitting = [path for path in traced if direction in traced[path]["names"]] or [min(traced)]
    # A second pass has whole turns, so live traces serve only where it lacks what is asked for.
    having = [path for path in fitting if layer in (None, *traced[path]["layers"])] or fitting
    fitting = [path for path in having if not traced[path].get("live")] or having
    if len(fitting) > 1:
        choices = ", ".join(map(str, fitting))
        raise UserError(f"Several files have such traces. Pass --model, or give one of: {choices}.")
    path, settings = fitting[0], traced[fitting[0]]
    primary = stored_settings(path).get("primary_layer")
    has, depth = settings["layers"], settings["model_layers"]
    layer = choose_layer(layer, has, primary, depth, f"{path}'s trace")
    highest = Highest(n, kinds, layer, _column(settings["names"], direction, path))
    require_traces(path)
    for trace in read_turns(path, rows_to_leave_out(path)):
        highest.see(trace)
    return highest.passages


def _column(names: list[str], direction: str, where: object) -> int:
    if direction not in names:
        raise UserError(f"{where} has no direction {direction!r}. It has: {', '.join(names)}.")
    return names.index(direction)
