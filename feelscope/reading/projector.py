"""Computing one block's results, with the model or from kept states."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from feelscope.device import download, free_memory
from feelscope.engine.collecting import Span, pack_spans, read_spans
from feelscope.engine.directions import Directions
from feelscope.engine.forest import Pack
from feelscope.engine.forward import ForwardPass
from feelscope.engine.selfcheck import PinnedTiles
from feelscope.engine.shrinking import until_it_fits, warn_of_shrinking
from feelscope.engine.steering import Intervention
from feelscope.engine.streaming import in_step
from feelscope.engine.taps import (
    DeviceDirections,
    ProjectionTap,
    Sample,
    StateTap,
    Tap,
    TokenStateTap,
    TokenTap,
)
from feelscope.errors import UserError
from feelscope.kernels.chosen_tiles import Choice
from feelscope.models.chat import Chat
from feelscope.reading.outputs import Output, at_positions, require_finite
from feelscope.reading.source import Block
from feelscope.reading.tokenising import tokenise
from feelscope.store.blocks import MARKED, BlockStore, Result, RowLabels, state_name
from feelscope.transcripts.turns import Tokeniser


@dataclass(frozen=True)
class BlockTask:
    digest: str
    block: Block
    characters: int
    outputs: list[Output]
    own: set[str | None]  # see `tokenise`
    interventions: list[Intervention]
    tiles: tuple[Choice, ...] = ()  # its job's record

    @property
    def positions(self) -> list[str]:
        """All the pooled positions. Those of kept states, which include the rest, go first."""
        outputs = sorted(self.outputs, key=lambda output: output.kind != "states")
        return list(dict.fromkeys(name for output in outputs for name in output.positions))


class Prepared(NamedTuple):
    task: BlockTask
    rows: list[RowLabels]
    spans: list[Span]
    packs: list[Pack]
    labels: Callable[[], dict[str, np.ndarray]]  # of the traced tokens
    marked: list[int]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.packs))


class Done(NamedTuple):
    results: list[Result]  # one for each of the task's outputs
    tokens: int
    rejections: dict[str, str]  # the template's reasons, by conversation; a worker cannot warn


class Projector:
    """Reads blocks. `prepare` needs only the host and `launch` the device, so the two overlap."""

    def __init__(
        self,
        model: ForwardPass,
        chat: Chat,
        context: int,
        sets: dict[str, Directions],
        max_tokens: int | None,
    ) -> None:
        self._model, self.tokeniser = model, Tokeniser(chat, context)
        self._max_tokens, self.tiling = max_tokens, PinnedTiles(model)
        self._may_share = not max_tokens  # a size that was asked for is not to be multiplied
        self.take(sets)
        self._host, self._device = threading.Lock(), threading.Lock()

    def take(self, sets: dict[str, Directions]) -> None:
        """Put these on the device, in place of any others."""
        model = self._model
        self._probes = {
            stem: DeviceDirections(x, model.kernels, model.device) for stem, x in sets.items()
        }

    def __call__(self, task: BlockTask) -> Done:
        """Read a whole block. A worker calls this from two threads, so its GPU never waits."""
        with self._host:
            prepared = self.prepare(task)
        with self._device:
            wait = self.launch(prepared)
        return wait()

    def prepare(self, task: BlockTask) -> Prepared:
        traced = any(output.kind == "tokens" for output in task.outputs)
        found = tokenise(task.block, self.tokeniser, task.own, task.positions, traced)
        packs = self._pack(found.spans)
        return Prepared(task, found.rows, found.spans, packs, found.labels, found.marked)

    def has_room(self, blocks: list[Prepared]) -> bool:
        """Whether another block should share these ones' sweep over streamed weights."""
        return self._may_share and sum(x.tokens for x in blocks) < self._model.sweep_tokens

    def launch_together(
        self, blocks: list[Prepared], on_tokens: Callable[[Prepared, float], None]
    ) -> list[Callable[[], Done]]:
        """Launch blocks in one sweep. Once memory has run out, each goes by itself."""
        if len(blocks) > 1 and self._may_share:
            try:
                return in_step([partial(self._launch, x, partial(on_tokens, x)) for x in blocks])
            except torch.OutOfMemoryError:
                self._may_share = False
            free_memory()
        return [self.launch(x, partial(on_tokens, x)) for x in blocks]

    def launch(
        self, prepared: Prepared, on_tokens: Callable[[float], None] = lambda _: None
    ) -> Callable[[], Done]:
        """Queue the block on the device. The function returned waits for its results."""
        work = partial(self._launch, on_tokens=on_tokens)
        return until_it_fits(work, prepared, self._smaller_packs)

    def _launch(self, prepared: Prepared, on_tokens: Callable[[float], None]) -> Callable[[], Done]:
        task, rows, spans, packs, make_labels, marked = prepared
        self.tiling.follow(task.tiles)
        taps = [self._tap(output, spans) for output in task.outputs]
        steering = [intervention.to(self._model.device) for intervention in task.interventions]
        broken = download(read_spans(self._model, spans, packs, taps, steering, on_tokens))
        copies = [{name: download(x) for name, x in tap.arrays().items()} for tap in taps]

        def wait() -> Done:
            labels = make_labels()  # while the device works
            results = [Result(rows, {name: copy() for name, copy in x.items()}) for x in copies]
            require_finite(broken(), results)
            finished = [
                Result(rows, {k: x for k, x in result.arrays.items() if k != "extremes"} | labels)
                if output.kind == "tokens"
                else at_positions(result, task.positions, output)
                for output, result in zip(task.outputs, results, strict=True)
            ]
            for output, result in zip(task.outputs, finished, strict=True):
                if marked and output.kind == "states":
                    result.arrays[MARKED] = np.array(marked, np.int64)
            rejected = (row.conversation for row in rows if row.status == "rejected")
            reasons = {name: self.tokeniser.rejections[name] for name in rejected}
            return Done(finished, prepared.tokens, reasons)

        return wait

    def _tap(self, output: Output, spans: list[Span]) -> Tap:
        if output.kind == "states":
            names = {layer: state_name(layer) for layer in output.layers}
            return StateTap(names, self._model.hidden, self._model.device)
        if output.kind == "tokens":
            return self._token_tap(output, sum(len(x.sequence) - x.traced for x in spans))
        probe = self._probes[output.stem]
        return ProjectionTap(probe, output.layers, len(spans), len(spans[0].groups))

    def _token_tap(self, output: Output, tokens: int) -> Tap:
        settings, layers = output.block_store.plan.settings, output.layers
        tap = TokenTap(self._probes[output.stem], layers, tokens) if settings["names"] else None
        if tap and not settings.get("states"):
            return tap
        return TokenStateTap(tap, layers, tokens, self._model.hidden)

    def _pack(self, spans: list[Span]) -> list[Pack]:
        return pack_spans(self._model, spans, self._max_tokens)

    def _smaller_packs(self, prepared: Prepared) -> Prepared:
        self._may_share = False
        limit = failed = max(map(len, prepared.packs), default=0)
        while limit > 1:
            self._max_tokens = limit = min(self._model.pack_size(self._max_tokens), limit // 2)
            packs = self._pack(prepared.spans)
            if max(map(len, packs)) < failed:
                warn_of_shrinking(limit)
                return prepared._replace(packs=packs)
        row = prepared.rows[int(np.argmax([len(span.sequence) for span in prepared.spans]))]
        raise UserError(
            f"Out of GPU memory on conversation {row.conversation!r} alone ({failed:,} tokens). "
            "Free some memory, or read fewer --layers."
        )


def reproject(states: BlockStore, block: str, probe: DeviceDirections, output: Output) -> Result:
    """Projections from kept states. They are the very values that a pass would have pooled."""
    layers, kept = output.layers, states.plan.positions
    rows, arrays = states.read(block, ["slots", *map(state_name, layers)])
    tap = ProjectionTap(probe, layers, len(rows), len(kept))
    slots = torch.from_numpy(arrays["slots"])
    for layer in layers:
        tap.see(Sample(layer, torch.from_numpy(arrays[state_name(layer)]), slots))
    result = Result(rows, {name: values.numpy() for name, values in tap.arrays().items()})
    require_finite(np.zeros((len(rows), 0), bool), [result])
    return at_positions(result, kept, output)
