"""The parts of a check that need the model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from feelscope.directions.extractor import Extractor, Layers
from feelscope.directions.histories import TokensToRead, typical_length
from feelscope.directions.positive_control import Control, summarise
from feelscope.directions.scores import HeldOutReadings
from feelscope.engine.directions import Directions
from feelscope.engine.forward import ForwardPass, NoLogits
from feelscope.engine.taps import DeviceDirections
from feelscope.experiment.concepts import DISTRESS, Concept
from feelscope.experiment.stories import Story

PROMOTED_TOKENS = 8


def read_held_out(
    extractor: Extractor, directions: Directions, stories: Iterable[Story], tokens: int
) -> HeldOutReadings:
    labels, batches = [], []
    on_device = DeviceDirections(directions, extractor.model.kernels, extractor.model.device)
    for batch, layers in extractor.means(stories, tokens):
        labels += [(story.emotion, story.side) for story in batch]
        batches.append(_project(on_device, layers))
    values, null = map(np.concatenate, zip(*batches, strict=True))
    return HeldOutReadings(labels, values, None if directions.null is None else null)


def measure_control(
    extractor: Extractor,
    directions: Directions,
    passages: list[TokensToRead],
    concept: Concept = DISTRESS,
) -> Control:
    """`passages` are the concept's `control_passages`."""
    numbers, batches = [], []
    on_device = DeviceDirections(directions, extractor.model.kernels, extractor.model.device)
    for batch, layers in extractor.passages(passages):
        numbers += batch
        batches.append(_project(on_device, layers))
    values, null = (np.concatenate(x)[np.argsort(numbers)] for x in zip(*batches, strict=True))
    paired, rivals = 2 * len(concept.control_pairs), concept.control_rivals
    moved = values[paired:] - values[1:paired:2][[x.pair for x in rivals]]
    names = np.array([x.name for x in rivals])
    control = summarise(
        values[0:paired:2],
        values[1:paired:2],
        None if directions.null is None else null[0:paired:2] - null[1:paired:2],
        names=directions.names,
        layers=directions.layer_numbers,
        primary_layer=directions.primary_layer,
        reader=extractor.encoder.checkpoint.name,
        directions=directions.hash,
        context_tokens=typical_length(passages),
    )
    means = {str(name): moved[names == name].mean(axis=0).tolist() for name in np.unique(names)}
    return replace(control, rivals=means, rival_texts=concept.rivals_hash)


def promoted_tokens(
    model: ForwardPass, tokenizer: Any, directions: Directions, layer: int
) -> dict[str, list[str]]:
    """The tokens that the LM head favours for each steering vector, taken as a state."""
    vectors = directions.directions if directions.steering is None else directions.steering
    try:
        logits = model.logits(torch.tensor(vectors[directions.layer_numbers.index(layer)]))
    except NoLogits:
        return {name: [] for name in directions.names}
    # An embedding matrix may be padded past the tokenizer's last token.
    best = logits[:, : len(tokenizer)].topk(PROMOTED_TOKENS).indices.tolist()
    return {
        name: [tokenizer.decode([token]) for token in tokens]
        for name, tokens in zip(directions.names, best, strict=True)
    }


def _project(directions: DeviceDirections, layers: Layers) -> tuple[np.ndarray, np.ndarray]:
    """[row, layer, K] and the shuffled directions' [row, S], where S may be 0."""
    found, null = {}, None
    for layer, states in layers:
        if layer in directions.layers:
            found[layer] = directions.read(states, layer)
        if layer == directions.primary_layer and directions.null is not None:
            null = directions.read(states, layer, directions.null).cpu().numpy()
    values = torch.stack([found[n] for n in directions.layers], dim=1).cpu().numpy()
    return values, np.empty((len(values), 0)) if null is None else null
