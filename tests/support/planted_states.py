"""States with a planted effect, whose true AUROC and false-positive rate are known exactly."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr

from feelscope.directions.probing.examples import Examples
from feelscope.directions.probing.search import Search
from feelscope.directions.probing.training import train_probe
from feelscope.engine.pooling import MEAN


@dataclass(frozen=True)
class World:
    """Normal states with a variance of 1, of which `alike` is shared by a group. At the last layer,
    positives are moved by `effect` along the first coordinate, and long texts along the second."""

    groups: int = 60
    size: int = 5
    hidden: int = 24
    layers: int = 2
    effect: float = 1.5
    alike: float = 0.3
    label: str = "example"  # or what it follows: "group", "length" or "middling length"

    def draw(self, seed):
        """The examples, and their states [layer, example, hidden]."""
        random = np.random.default_rng(seed)
        groups = np.arange(self.groups).repeat(self.size)
        shared = random.standard_normal((self.layers, self.groups, self.hidden))[:, groups]
        states = self.alike**0.5 * shared + (1 - self.alike) ** 0.5 * random.normal(
            size=shared.shape
        )
        long = random.standard_normal(len(groups))
        noisy = long + 0.3 * random.standard_normal(len(groups))
        labels = {
            "example": random.permutation(len(groups)) % 2 == 1,
            "group": groups % 2 == 1,
            "length": noisy > 0,
            "middling length": abs(noisy) < 0.7,
        }[self.label]
        states[-1, :, 0] += self.effect * labels
        if "length" in self.label:
            states[-1, :, 1:3] += 5 * np.stack([long, abs(long)], axis=1)
        texts = [f"w{a} w{b}" for a, b in random.integers(8, size=(len(groups), 2))]
        return Examples(labels, groups, texts, np.exp(5 + long / 2).round()), states

    def train(self, seed, **options):
        examples, states = self.draw(seed)
        options = {"poolings": [MEAN], "seed": seed} | options
        return train_probe(examples, lambda layer, _: states[layer], range(self.layers), **options)

    def trial(self, seed, fpr):
        """The nested procedure alone, which is quicker: its ranking, and the probe's truth."""
        examples, states = self.draw(seed)
        search = Search(examples, lambda layer, _: states[layer], seed, torch.device("cpu"))
        search.fit(list(range(self.layers)), [MEAN])
        held = search.nested(list(search.fits))
        probe, _ = search.directions(list(search.fits), fpr)
        return held.ranking(examples.targets, examples.groups), self.truth(probe)

    def truth(self, probe):
        """The saved probe's AUROC on new groups, the share of their negatives that it flags, and
        its recall at a false-positive rate of exactly 5%."""
        layer = probe.primary_layer
        (direction,), center = probe.at(layer)
        moved = direction[0] * self.effect * (layer == self.layers - 1)
        negative, positive = (probe.logits(x - direction @ center, layer)[0] for x in (0, moved))
        deviation = probe.slope[layer, 0] * np.linalg.norm(direction)
        gap = (positive - negative) / deviation
        cut = np.nan if probe.threshold is None else probe.threshold[0]
        return {
            "auroc": ndtr(gap / 2**0.5),
            "fpr": ndtr((negative - cut) / deviation),
            "recall": ndtr(gap - 1.6449),
        }
