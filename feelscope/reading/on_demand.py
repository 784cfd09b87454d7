"""A reader whose model is loaded only if kept states do not suffice."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from feelscope.engine.options import Loading
from feelscope.errors import UserError
from feelscope.models.copies import tensors_hash_of
from feelscope.models.identity import ModelId
from feelscope.reading.in_memory import LoadedReader
from feelscope.reading.kept_states import kept_by, kept_stores
from feelscope.reading.model_choice import Checkpoints, choose_reader
from feelscope.reading.source import Source
from feelscope.store.blocks import BlockStore

FACTS = ("revision", "dtype", "engine", "quantization", "template_of")


class ReaderOnDemand:
    """`options` are the fields of `Loading`, and `made_for` is the metadata of a set to be read.

    By default the model is that set's, or else the one that kept states, or else the writer.
    """

    def __init__(
        self, options: dict[str, Any], sources: list[Source], made_for: Mapping[str, str] = {}
    ) -> None:
        self._asked, given = Loading(**options), options.get("model")
        self._checkpoints = Checkpoints(self._asked)
        self._loaded = given if isinstance(given, LoadedReader) else None
        if self._loaded:
            self.described, self._reuses = self._loaded.described, self._loaded.reuses
            return
        stored = [kept.plan.settings for source in sources for kept in kept_stores(source)]
        asked = self._asked
        if not asked.model:
            usual = made_for if "model" in made_for else _usual_reader(sources[0], stored)
            template = asked.template or usual.get("template_of")
            on_hub = usual is made_for and not Path(usual["model"]).is_absolute()
            revision = asked.revision or (usual.get("revision") if on_hub else None)
            asked = replace(asked, model=usual["model"], revision=revision, template=template)
        self.described = choose_reader(asked, sources[0], stored, self._checkpoints)
        self._reuses = True

    def kept(self, source: Source) -> list[BlockStore]:
        """The states that this very reader has kept of a source."""
        stores = list(kept_stores(source)) if self._reuses else []
        steering = [x.describe() for x in self.described.replay(source)] if stores else []
        return [x for x in stores if kept_by(x.plan, self.described, source, steering)]

    def facts(self) -> dict[str, str]:
        """What a set's metadata says of the model that it was made for."""
        reader = self.described
        known = {x: getattr(reader, x) for x in FACTS} | {"model": reader.location}
        if self._loaded:  # or else its weights would be read only to be hashed
            known["tensors_hash"] = tensors_hash_of(ModelId(reader.location, reader.revision))
        return {name: x for name, x in known.items() if x}

    def loaded(self, depth: int, why: str) -> LoadedReader:
        """The model, up to the depth that is first asked for. `why` explains a failure to load."""
        if self._loaded is None:
            reader, asked = self.described, self._asked
            try:
                files = reader.open(self._checkpoints)
                model = asked.load(files, dtype=reader.dtype, engine=reader.engine, depth=depth)
            except UserError as error:
                raise UserError(f"{error} The model is needed because {why}.") from error
            self._loaded = LoadedReader(files, model, reader.dtype, max_tokens=asked.max_tokens)
        return self._loaded


def _usual_reader(source: Source, stored: list[dict[str, Any]]) -> Mapping[str, str]:
    models = sorted({settings["model"] for settings in stored})
    if len(models) > 1:
        raise UserError(f"States were kept by {' and '.join(models)}. Choose one with --model.")
    return stored[0] if stored else {"model": source.writer()}
