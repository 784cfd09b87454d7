"""The reader that `feelscope.load` gives: one model in memory, for the whole loop."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feelscope.directions.corpus import DEFAULT_NEUTRAL, Corpus, HeldTexts, Texts
from feelscope.directions.extractor import CHAT_POSITION, Encoder, Extractor
from feelscope.directions.plan import BuildOptions, BuildPlan
from feelscope.engine.directions import Directions
from feelscope.engine.forward import ForwardPass
from feelscope.engine.options import Loading
from feelscope.engine.resident import Resident
from feelscope.engine.shrinking import shrinks_packs
from feelscope.engine.steering import Intervention
from feelscope.errors import UserError
from feelscope.experiment.concepts import GivenConcept, corpus_files
from feelscope.files import digest
from feelscope.generation.answers import Generated, OnToken, answer
from feelscope.generation.backends import CAPACITY
from feelscope.generation.base import Sampling
from feelscope.generation.interventions import Steers, interventions_of
from feelscope.generation.token_backend import LocalBackend
from feelscope.generation.watching import StopAbove, watch_of
from feelscope.models.checkpoint import Checkpoint
from feelscope.reading.in_memory import LoadedReader
from feelscope.reading.inputs import GivenDirections, Inputs, items_of, records_of, source_of
from feelscope.reading.options import Layers
from feelscope.reading.source import Source

if TYPE_CHECKING:
    import xarray

    from feelscope.workflows.monitor import Monitor

CPU_BUILD_TOKENS = 512  # in a pack; larger ones take more memory than a small model's weights allow


class Reader(LoadedReader, Resident):
    """It has `.layers` layers, each `.hidden` wide, and an `.engine`."""

    def __init__(
        self, checkpoint: Checkpoint, model: ForwardPass, loading: Loading, *, reuses: bool = False
    ) -> None:
        LoadedReader.__init__(self, checkpoint, model, loading.dtype, reuses=reuses)
        known_as = {"revision": loading.revision, "label": loading.label}
        ready = {"dtype": self._reader.dtype, "engine": model.engine, "template": loading.template}
        Resident.__init__(self, checkpoint, model, loading.engine_options | known_as | ready)
        self._marks: set[str] = set()  # of the steering that it has generated with

    @shrinks_packs
    def build(
        self,
        records: Inputs | None = None,
        *,
        concept: GivenConcept = None,
        at: str = CHAT_POSITION,
        neutral: Inputs | None = None,
        method: str = "whiten",
        hold_out: int = 0,
        primary_layer: int | None = None,
        seed: int = 0,
        max_tokens: int | None = None,
    ) -> Directions:
        """Directions, as `build_directions` makes them, with no file written.

        `records` are stories, each with `emotion` and `text`, or pairs, each with `name`,
        `positive` and `negative`. They are given as a list, a table or files. `neutral` is a list
        of texts, or a file. The result's `.save(path)` writes it for the commands.
        """
        given = [] if records is None else _texts(records, "records")
        shipped = corpus_files(None, concept) if concept or not given else []
        plain = DEFAULT_NEUTRAL if neutral is None else _texts(neutral, "neutral", several=False)[0]
        asked = BuildOptions(at, method, hold_out, primary_layer, seed)
        if self.forward_pass.device.type == "cpu" and not self.forward_pass.streamed:
            max_tokens = max_tokens or CPU_BUILD_TOKENS
        with self._lock:
            plan = BuildPlan(Corpus([*given, *shipped]), plain, self.checkpoint, asked)
            extractor = Extractor(self.forward_pass, Encoder(self.checkpoint, at), max_tokens)
            built = plan.build().run(extractor)
        how = {"dtype": self._reader.dtype, "engine": self.engine}
        return plan.described(built, tensors_hash=self._tensors_hash, **how)

    def probe(
        self,
        inputs: Inputs,
        labels: str | Iterable[Any],
        groups: str | Iterable[Any] | None = None,
        *,
        control: Inputs | None = None,
        fpr: float = 0.01,
        pooling: str | Iterable[str] | None = None,
        layers: Layers = None,
        seed: int = 0,
    ) -> "Monitor":
        """A probe, trained and tested as `train_probe` does it, with no file written.

        `inputs` and `control` are what `read` takes. `labels` and `groups` each have a value for
        every input or every reply, or else are a name such as "rating>=5". None is no label.
        The result is a set of directions. It also has `.summary`, the table `.scores`, each
        reply's `.held_out` score, and `.save(path)`.
        """
        from feelscope.workflows.train_probe import ProbeJob, ProbeOptions  # which imports pandas

        asked = ProbeOptions(labels, groups, control, fpr, pooling, layers, seed)
        return ProbeJob([source_of(inputs)], asked, {"model": self}).run()

    def generate(
        self,
        chats: Inputs,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        seed: int = 0,
        prefill: str | None = None,
        steer: Steers = None,
        *,
        watch: GivenDirections | None = None,
        layers: Layers = None,
        stop_above: StopAbove = None,
        on_token: OnToken | None = None,
        thinking: bool = False,
        force: bool = False,
    ) -> Generated:
        """One more reply to each chat. A text stands for a chat of one user's message.

        `chats` is otherwise what `read` takes. Temperature 0 is greedy. `prefill` is the reply's
        first words, and is part of the reply. `steer` is a `Steer`, or a list of them, and
        `force` accepts directions that were made for another model.

        With `watch`, which is directions or a probe, each new token is read at `layers`, and the
        result has a `.trace`. `stop_above={"distress": 3.0}` ends a reply at the first token that
        reads higher, and a key may also be (name, layer). A probe stops at its own threshold,
        unless `stop_above` is False. `.stopped` and `.crossings` say which replies ended so.
        `on_token` is called with each token as it comes: `.chat`, `.text`, `.token_id`, and
        `.readings` [layer, direction].
        """
        sampling = Sampling(temperature, max_new_tokens, thinking)
        asked = list(source_of(_as_chats(chats)).conversations())
        if not isinstance(begun := prefill or "", str) or not isinstance(seed, Integral):
            raise UserError("`prefill` must be a text, and `seed` a whole number.")
        steering = interventions_of(steer, self.checkpoint, force=force)
        if watched := watch_of(watch, layers, stop_above):
            watched.require_fit(self.checkpoint, force)
        if on_token is not None and not (watched and callable(on_token)):
            raise UserError("`on_token` must be a function, and needs directions to `watch`.")
        settings = self._reader.settings | {"steering": [x.describe() for x in steering]}
        mark = digest(settings["steering"]) if steering else ""
        with self._lock:
            if (backend := self._backend).watching:
                raise UserError("A reader cannot generate inside its own `on_token`.")
            self._marks.add(mark)
            try:
                backend.steer(steering)
                backend.watch(watched)
                how = sampling, seed, begun, mark, settings, on_token
                return answer(backend, str(self), asked, *how)
            finally:
                backend.watch(None)
                backend.steer(())  # which also frees the keys and values

    @cached_property
    def _backend(self) -> LocalBackend:
        from feelscope.generation.local.backend import TransformersBackend  # slow to import

        how: dict[str, Any] = {"concurrency": CAPACITY["transformers"], "loaded": self.forward_pass}
        return TransformersBackend(self.checkpoint, self._reader.dtype, **how)

    @cached_property
    def _tensors_hash(self) -> str | None:
        """Only files that still hold the loaded weights can give it."""
        with suppress(UserError, OSError):
            return self.open(None, None).tensors_hash()
        return None

    def _steering(self, source: Source, steer: Steers, force: bool) -> list[Intervention]:
        # Whoever steered this very reader has the `Steer` at hand, and has chosen to leave it out.
        marks = {mark for joined in source.steered_by for mark in joined.split()}
        if steer is None and (source.origin or not marks <= self._marks):
            return super()._steering(source, steer, force)
        return interventions_of(steer, self.checkpoint, force=force)

    def _add_labels(self, dataset: "xarray.Dataset", source: Source) -> None:
        from feelscope.analysis.loading.labels import add_labels, label_table  # imports pandas

        add_labels(dataset, label_table(source.conversations(), source.origin))


def _texts(given: Inputs, what: str, several: bool = True) -> list[Texts]:
    """A file, a list of files, or else records."""
    if isinstance(given, str | PathLike):
        return [Path(given)]
    items = items_of(given, what)
    if several and all(isinstance(x, str | PathLike) and os.path.isfile(x) for x in items):  # noqa: PTH113
        return list(map(Path, items))
    return [HeldTexts(what, list(records_of(items, what)))]


def _as_chats(given: Inputs) -> Inputs:
    if isinstance(given, str | PathLike):
        return given
    return [_as_chat(item) for item in items_of(given, "chats")]


def _as_chat(item: Any) -> Any:
    """Take a bare prompt for a user's message, and drop the ids of replies that were removed."""
    if isinstance(item, str):
        return [{"role": "user", "content": item}]
    if not isinstance(item, Mapping):
        return item
    if "messages" not in item and isinstance(item.get("prompt"), str):
        rest = {key: x for key, x in item.items() if key != "prompt"}
        return rest | {"messages": _as_chat(item["prompt"])}
    if isinstance(item.get("sampled"), list):
        replies = sum(x.get("role") == "assistant" for x in item.get("messages", ()))
        return {**item, "sampled": item["sampled"][:replies]}
    return item
