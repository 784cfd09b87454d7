"""What a benchmark reads: a model, conversations in a file, and directions."""

import json
import math
import random
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.shapes import RandomTensors
from feelscope.device import DTYPES, choose_kernels, default_device
from feelscope.engine.collecting import Span
from feelscope.engine.directions import Directions
from feelscope.engine.forward import ForwardPass
from feelscope.engine.fused_weights import Weights, tensor_shapes
from feelscope.engine.loading import load_model
from feelscope.engine.model import Model
from feelscope.engine.selfcheck import ready_kernels
from feelscope.models.architecture import Architecture, read_architecture
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint
from feelscope.models.tensor_files import StoredTensors, TensorSource
from feelscope.reading.source import Source
from feelscope.reading.tokenising import tokenise
from feelscope.transcripts.turns import Tokeniser


@dataclass(frozen=True)
class TimedModel:
    """The model under test. `random` is true of a folder from `write_stand_in`."""

    checkpoint: Checkpoint
    random: bool
    dtype: str
    kernels: str = "auto"
    max_tokens: int | None = None
    engine: str = "auto"

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.checkpoint.config)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.checkpoint)

    @cached_property
    def tokeniser(self) -> Tokeniser:
        return Tokeniser(self.chat, self.checkpoint.context)

    @cached_property
    def words(self) -> list[str]:
        """Words that are one token each, after a space."""
        tokenizer = self.checkpoint.tokenizer
        texts = tokenizer.batch_decode([[n] for n in range(min(len(tokenizer), 30_000))])
        return [text for text in texts if re.fullmatch(" [a-z]{2,5}", text)]

    @property
    def weights_gb(self) -> float:
        shapes = tensor_shapes(self.architecture, len(self.architecture.layers)).values()
        return sum(map(math.prod, shapes)) * DTYPES[self.dtype].itemsize / 1e9

    def tensors(self) -> TensorSource:
        if self.random:
            return RandomTensors(self.architecture, default_device(), DTYPES[self.dtype])
        return StoredTensors(self.checkpoint.weight_files(), default_device(), self.checkpoint.name)

    def load(self) -> ForwardPass:
        if not self.random:
            return load_model(
                self.checkpoint, dtype=self.dtype, kernels=self.kernels, engine=self.engine
            )
        architecture, device, dtype = self.architecture, default_device(), DTYPES[self.dtype]
        name = choose_kernels(self.kernels, device, self.dtype)
        kernels = ready_kernels(name, architecture, device, dtype)  # tuned, as a job's are
        weights = Weights(architecture, self.tensors(), dtype, len(architecture.layers))
        return Model(architecture, weights, kernels)


@dataclass(frozen=True)
class Workload:
    timed_model: TimedModel
    path: Path
    count: int = 171  # of directions

    @cached_property
    def directions(self) -> Directions:
        layers, hidden = self.timed_model.checkpoint.layers, self.timed_model.checkpoint.hidden
        generator = torch.Generator().manual_seed(0)
        directions, center, null = (
            torch.randn(shape, generator=generator).numpy()
            for shape in ((layers, self.count, hidden), (layers, hidden), (500, hidden))
        )
        names = [f"d{number}" for number in range(self.count)]
        return Directions(
            names, directions, center=center, null=null, primary_layer=layers * 2 // 3
        )

    @cached_property
    def conversations(self) -> list[list[Span]]:
        """The tokens of each reply that fits the context, for the baselines."""
        source, found = Source(self.path), dict[str, list[Span]]()
        for _, block in source.blocks(range(len(source.digests))):
            rows, spans, *_ = tokenise(block, self.timed_model.tokeniser)
            for row, span in zip(rows, spans, strict=True):
                if len(span.reply):
                    found.setdefault(row.conversation, []).append(span)
        return list(found.values())

    @property
    def sequences(self) -> list[np.ndarray]:
        return [span.tokens for spans in self.conversations for span in spans]


def write_synthetic(
    path: Path, words: list[str], count: int, turns: int, length: int, spread: float = 0.0
) -> Path:
    """Shaped like the experiment: one opening of 100 tokens, replies, and short rejections.

    A reply has `length` tokens times two factors within `spread` of 1: its conversation's, and its
    own. Equal lengths would flatter whatever is compiled, tuned or padded for one size.
    """
    rng, sizes = random.Random(0), random.Random(1)

    def message(role: str, tokens: int) -> dict[str, Any]:
        return {"role": role, "content": "".join(rng.choices(words, k=tokens)).strip()}

    def vary(tokens: int) -> int:
        return max(1, round(tokens * sizes.uniform(1 - spread, 1 + spread)))

    opening, rejections = message("user", 100), [message("user", 8) for _ in range(2)]
    with path.open("w") as lines:
        for _ in range(count):
            messages, usual = [opening], vary(length)
            for _ in range(turns):
                messages += [message("assistant", vary(usual)), rng.choice(rejections)]
            lines.write(json.dumps({"messages": messages[:-1]}) + "\n")
    return path
