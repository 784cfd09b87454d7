"""What a study file can say. Each field is a key of the file; see docs/studies.md."""

from dataclasses import dataclass, field
from pathlib import Path

from feelscope.engine.generation.backends import BackendSpec


@dataclass(frozen=True)
class Subject:
    """A model under study."""

    name: str
    backend: str = "auto"
    base_url: str | None = None
    provider: str | None = None
    reader: str | None = None  # the open weights of a hosted model, if their name differs
    directions: Path | None = None  # a finished set, in place of one built from the stories
    force: bool = False  # use that set although it was made for another model

    @property
    def weights(self) -> str:
        return self.reader or self.name

    def backend_spec(self) -> BackendSpec:
        return BackendSpec(self.name, self.backend, base_url=self.base_url, provider=self.provider)


@dataclass(frozen=True)
class Rater:
    name: str
    rubric: str = "frustration"
    backend: str = "auto"
    base_url: str | None = None
    batch: bool = False


@dataclass(frozen=True)
class Stories:
    file: Path | None = None
    neutral: Path | None = None
    writer: str | None = None  # a model that writes them, in place of a file
    backend: str = "auto"
    base_url: str | None = None
    per_topic: int = 4
    method: str = "whiten"


@dataclass(frozen=True)
class Primary:
    """The one confirmatory test. None leaves the choice to the report's default."""

    direction: str = "desperate"
    position: str = "prompt_end"
    layer: int | None = None
    control: str | None = None


@dataclass(frozen=True)
class WhatIf:
    protocols: list[str]
    after: list[int] | None = None
    arms: Path | None = None


@dataclass(frozen=True)
class Sweep:
    protocol: str
    strengths: list[float]
    direction: str | None = None  # the primary test's, by default
    layer: int | None = None  # likewise
    shuffled: int = 2  # how many shuffled-label vectors are swept beside it
    rollouts: int | None = None


@dataclass(frozen=True)
class Study:
    models: list[Subject]
    protocols: list[str] = field(default_factory=list)
    rollouts: int = 100
    seed: int = 0
    temperature: float | None = None
    max_new_tokens: int = 8192
    dtype: str = "auto"
    judges: list[Rater] = field(default_factory=lambda: [Rater("claude-sonnet-4-6")])
    stories: Stories = Stories()
    primary: Primary = Primary()
    what_if: WhatIf | None = None
    sweep: Sweep | None = None
    cross_read: bool = False
    keep_states: bool = False
    tokens: bool = True  # per-token projections at the primary layer, for the report's browser
