"""The reader: the model, in one revision and dtype, that a source is read with."""

import logging
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from feelscope.engine.architecture import read_architecture
from feelscope.engine.chat import Chat
from feelscope.engine.checkpoint import Checkpoint, canonical_name
from feelscope.engine.device import choose_dtype
from feelscope.engine.steering import Intervention
from feelscope.errors import UserError
from feelscope.experiment.projecting.source import Source
from feelscope.settings import differences

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reader:
    """Stored with all results, so that finished work and kept states need no model files."""

    model: str
    revision: str
    template: str  # its hash
    dtype: str
    model_layers: int
    hidden: int

    def open(self) -> Checkpoint:
        checkpoint = Checkpoint(self.model, self.revision)
        if changed := differences(asdict(self), asdict(describe(checkpoint, self.dtype))):
            raise UserError(f"{self.model} has changed: {'; '.join(changed)}.")
        return checkpoint

    def wrote(self, source: Source, model: str | None) -> bool:
        """Whether this is the model that generated a conversation said to be by `model`."""
        if revision := source.run_settings.get("revision"):
            return revision == self.revision
        return model is not None and canonical_name(model) == self.model

    def replay(self, source: Source) -> list[Intervention]:
        """The steering to apply, so that the states are those of the steered model."""
        if source.run is None or not source.run_settings.get("steering"):
            return []
        if self.wrote(source, source.writer()):
            return source.run.interventions()
        log.warning(
            "%s was steered, but another model reads it: that is not replayed.", source.path
        )
        return []


def describe(checkpoint: Checkpoint, dtype: str) -> Reader:
    architecture = read_architecture(checkpoint.config)
    return Reader(
        model=checkpoint.name,
        revision=checkpoint.revision,
        template=Chat(checkpoint).template_hash,
        dtype=choose_dtype(dtype),
        model_layers=len(architecture.layers),
        hidden=architecture.hidden,
    )


def choose_reader(name: str, dtype: str, source: Source, stored: list[dict[str, Any]]) -> Reader:
    """`stored` are the settings of earlier work in the output folder. Where it was done by this
    model, its revision and (for `auto`) its dtype carry on, whatever is current by now."""
    name = canonical_name(name)
    earlier = next((settings for settings in stored if settings["model"] == name), None)
    if earlier:
        reader = Reader(**{field.name: earlier[field.name] for field in fields(Reader)})
        dtype = reader.dtype if dtype == "auto" else dtype
        if not any(Path(name).glob("*.safetensors")):  # a Hub model, or weights that are gone
            return replace(reader, dtype=choose_dtype(dtype))
    own = name == source.run_settings.get("model")
    revision = source.run_settings.get("revision") if own else None
    reader = describe(Checkpoint(name, revision), dtype)
    if revision and revision != reader.revision:
        log.warning("%s has changed since the run, so it reads as another model would.", name)
    return reader
