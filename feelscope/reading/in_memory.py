"""A model that stays loaded, and reads into memory what `project` would store."""

import os
import threading
from collections.abc import Callable, Container, Iterator
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from rich.filesize import decimal

from feelscope.engine.directions import Directions
from feelscope.engine.forward import ForwardPass
from feelscope.engine.steering import Intervention
from feelscope.engine.streaming import free_bytes
from feelscope.errors import UserError
from feelscope.files import stamp_of
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint
from feelscope.progress import progress
from feelscope.reading.inputs import GivenDirections, Inputs, directions_of, source_of
from feelscope.reading.kept_states import from_kept_states
from feelscope.reading.model_choice import ReadingModel, describe
from feelscope.reading.options import Layers, parse_layers
from feelscope.reading.outputs import (
    WHOLE_TURNS,
    Kind,
    Output,
    choose_layers,
    position_settings,
    projection_settings,
)
from feelscope.reading.projector import BlockTask, Done, Projector
from feelscope.reading.source import Source
from feelscope.reading.stream import stream, warn_of_unread
from feelscope.reading.tokenising import tokenise
from feelscope.store.blocks import BlockPlan, BlockStore, trace_bytes
from feelscope.store.traces import Trace, traces_in
from feelscope.transcripts.dropped import check_template
from feelscope.transcripts.positions import At, parse_positions

if TYPE_CHECKING:
    import xarray

SET = "the directions"


class _ReadingTask(NamedTuple):
    """What one call wants of every block."""

    plan: BlockPlan
    outputs: list[Output]
    steering: list[Intervention]


class LoadedReader:
    """A loaded model. It has `.layers` layers, each `.hidden` wide, and an `.engine`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: ForwardPass,
        dtype: str,
        *,
        reuses: bool = False,
        max_tokens: int | None = None,
    ) -> None:
        """A reader `reuses` kept states only if its revision vouches for its weights and its
        tokenizer. Objects that were handed over may have changed since they left their files."""
        self._reader, self.reuses = describe(checkpoint, dtype, model.engine), reuses
        self.engine, chat = model.engine, Chat(checkpoint, documents=True)
        self._projector = Projector(model, chat, checkpoint.context, {}, max_tokens)
        self.layers, self.hidden = self._reader.model_layers, self._reader.hidden
        self._set: Directions | None = None  # the one that is on the device
        self._stamp: object = None  # of the file that it came from
        self._lock = threading.RLock()  # a listener to `generate` may read

    def __repr__(self) -> str:
        return f"<feelscope reader of {self._reader.model}, in {self._reader.dtype}>"

    @property
    def described(self) -> ReadingModel:
        return self._reader

    def read(
        self,
        inputs: Inputs,
        directions: GivenDirections | None = None,
        at: At = None,
        layers: Layers = None,
        states: bool = False,
        *,
        steer: Any = None,
        force: bool = False,
    ) -> "xarray.Dataset":
        """A row for each reply or document, laid out as `feelscope.open` gives it.

        `inputs` is a run, a file, or a list of texts, lists of messages or conversation records.
        `directions` is a file, a set, or a dict of name → array [layer, hidden]. `at` names the
        positions. With `states`, the result also has the pooled states themselves. `force` accepts
        directions that were made for another model.

        `steer` is a `Steer` or a list of them. Pass what you generated with, to read the states
        that wrote the replies. A run's own steering is replayed, unless `steer` takes its place.

        Where a run has states that this model kept, it makes no forward pass.
        """
        from feelscope.store.datasets import readings_dataset  # which imports pandas

        positions, source = parse_positions(at, "`at`"), source_of(inputs)
        with self._lock:
            found = None if directions is None else self._directions(directions, force)
            chosen = self._layers(layers, found)
            settings = {"layers": chosen} | position_settings(positions)
            settings |= projection_settings(found, chosen, positions) if found else {}
            wanted: dict[Kind, bool] = {"projections": bool(found), "states": states or not found}
            steering = self._steering(source, steer, force)
            task = self._task(source, settings, [kind for kind in wanted if wanted[kind]], steering)
            if wanted["states"]:
                self._require_memory(task.plan.rows * len(positions), chosen)
            kept = from_kept_states(source, self._reader, task.outputs, found)
            done = dict(kept) if self.reuses else {}
            for reused in done.values():
                warn_of_unread(reused)
            self._run(source, task, done.__setitem__, without=done)
        blocks = {
            output.kind: [done[block].results[number] for block in source.digests]
            for number, output in enumerate(task.outputs)
        }
        dataset = readings_dataset(
            task.plan, blocks.get("projections", []), blocks.get("states", [])
        )
        self._add_labels(dataset, source)
        return dataset if states else dataset.drop_vars("states", errors="ignore")

    def trace(
        self,
        inputs: Inputs,
        directions: GivenDirections | None = None,
        layers: Layers = None,
        states: bool = False,
        *,
        steer: Any = None,
        force: bool = False,
    ) -> "xarray.Dataset":
        """`projections` [token, layer, direction], for every token of every turn.

        Each token has the coordinates `conversation`, `turn`, `kind`, `text` and `token_id`. With
        `states`, the result also has `states` [token, layer, hidden], and needs no `directions`.
        The other arguments are those of `read`. A notebook shows the result as coloured text.
        """
        from feelscope.store.datasets import tokens_dataset  # which imports pandas

        if directions is None and not states:
            raise UserError("A trace needs `directions`, or states=True, or both.")
        traces = list[Trace]()
        asked = source_of(inputs), directions, layers
        plan = self.each_trace(*asked, traces.append, states, steer=steer, force=force)
        return tokens_dataset(traces, plan)

    def each_trace(
        self,
        source: Source,
        directions: GivenDirections | None,
        layers: Layers,
        take: Callable[[Trace], None],
        states: bool = False,
        *,
        steer: Any = None,
        force: bool = False,
        without: Container[str] = (),
    ) -> BlockPlan:
        """Hand over one turn's trace at a time, for a source too large to hold them all. The
        blocks whose digests are in `without` are passed over."""

        def keep(_: str, done: Done) -> None:
            for trace in traces_in(done.results[0], chosen):
                take(trace)

        with self._lock:
            found = None if directions is None else self._directions(directions, force)
            chosen = self._layers(layers, found)
            settings: dict[str, Any] = {"names": [], "layers": chosen} | WHOLE_TURNS
            settings |= {"directions": found.hash, "names": found.names} if found else {}
            settings |= {"states": True} if states else {}
            task = self._task(source, settings, ["tokens"], self._steering(source, steer, force))
            for tokens in accumulate(self._traced_tokens(source)) if states else ():
                self._require_memory(tokens, chosen)
            self._run(source, task, keep, without)
        return task.plan

    def keep_states(
        self, source: Source, folder: Path, layers: list[int], positions: list[str]
    ) -> BlockStore:
        """Write a source's pooled states into a folder, a block at a time."""

        def keep(block: str, done: Done) -> None:
            kept.write(block, done.results[0])

        with self._lock:
            settings = {"layers": layers} | position_settings(positions)
            task = self._task(source, settings, ["states"], self._steering(source, None, False))
            kept = BlockStore(folder, task.plan)
            self._run(source, task, keep)
        return kept

    def _add_labels(self, dataset: "xarray.Dataset", source: Source) -> None:
        """Ratings belong to a later room, so the reader in `workflows/` adds them and outcomes."""

    def _steering(self, source: Source, steer: Any, force: bool) -> list[Intervention]:
        """The run's own steering. The reader in `workflows/` also takes a `Steer` in its place."""
        return self._reader.replay(source)

    def _directions(self, given: GivenDirections, force: bool) -> Directions:
        """Load directions. An unchanged file is not read again, which is slower than a chat."""
        reader, stamp = self._reader, _stamp(given)
        found = self._set if self._set and stamp and stamp == self._stamp else directions_of(given)
        found.require_fit(self.layers, self.hidden, "`directions`", reader.model)
        if not force:
            found.require_model(reader.model, reader.revision, "`directions`", "Pass force=True")
        if found is not self._set:
            self._projector.take({SET: found})
            self._set, self._stamp = found, stamp
        return found

    def _layers(self, wanted: Layers, directions: Directions | None) -> list[int]:
        covered = directions.layer_numbers if directions else range(self.layers)
        return choose_layers(
            parse_layers(wanted, "`layers`"), covered, self.layers, "`layers`", "`directions`"
        )

    def _traced_tokens(self, source: Source) -> Iterator[int]:
        """How many tokens of each block a trace would have."""
        tokeniser, own = self._projector.tokeniser, self._reader.own(source)
        for _, block in source.blocks(range(len(source.digests))):
            spans = tokenise(block, tokeniser, own, (), traced=True).spans
            yield sum(len(x.sequence) - x.traced for x in spans)

    def _require_memory(self, count: int, layers: list[int]) -> None:
        """States are held twice for a moment, as their blocks are joined."""
        needed = 2 * trace_bytes(count, len(layers), self.hidden)
        if needed > (free := free_bytes(torch.device("cpu"))):
            raise UserError(
                f"These states need at least {decimal(needed)} of memory, and {decimal(free)} is "
                "free. Choose fewer `layers` or inputs. Pooled states can also stay on disk, with "
                "`project --keep-states` and `feelscope.open_states`."
            )

    def _task(
        self,
        source: Source,
        settings: dict[str, Any],
        kinds: list[Kind],
        steering: list[Intervention],
    ) -> _ReadingTask:
        settings = self._reader.settings | {"steering": [x.describe() for x in steering]} | settings
        plan = BlockPlan(settings, source.digests, sum(size.rows for size in source.sizes))
        unused = BlockStore(Path(), plan)  # which is never written to
        return _ReadingTask(plan, [Output(kind, SET, unused) for kind in kinds], steering)

    def _run(
        self,
        source: Source,
        task: _ReadingTask,
        take: Callable[[str, Done], None],
        without: Container[str] = (),
    ) -> None:
        """Give `take` the digest and the results of each block, but for those in `without`."""
        check_template(self._projector.tokeniser, source.conversations())
        own, digests = self._reader.own(source), source.digests
        sizes = {n: x.characters for n, x in enumerate(source.sizes) if digests[n] not in without}

        def keep(block: BlockTask, done: Done) -> None:
            take(block.digest, done)
            warn_of_unread(done)

        blocks = (
            BlockTask(digests[n], block, sizes[n], task.outputs, own, task.steering)
            for n, block in source.blocks(sizes)
        )
        with progress("Reading", sum(sizes.values()) if len(sizes) > 1 else 0) as advance:
            stream(self._projector, blocks, advance, keep)


def _stamp(given: GivenDirections) -> tuple[int, ...] | None:
    if not isinstance(given, str | Path) or not os.path.isfile(given):  # noqa: PTH113
        return None
    return stamp_of(Path(given))
