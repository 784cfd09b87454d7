"""The batcher on the native engine, so that a reader writes with the weights that it reads with."""

from collections.abc import Sequence

from torch import Tensor

from feelscope.engine.model import Model
from feelscope.engine.steering import Intervention
from feelscope.generation.local.batcher import Batcher
from feelscope.generation.local.slots import Step


class NativeBatcher(Batcher):
    model: Model
    _interventions: Sequence[Intervention] = ()

    def steer(self, interventions: Sequence[Intervention]) -> None:
        self._interventions = [x.to(self.model.device) for x in interventions]

    def _logits(self, ids: Tensor, step: Step) -> Tensor:
        def attend(number: int, *qkv: Tensor) -> Tensor:
            kind = self.model.architecture.layers[number]
            heads_first = (x.transpose(0, 1)[None] for x in qkv)
            mixed = step.attend(number, *heads_first, scale=kind.scale, window=kind.window)
            return mixed[0].flatten(1)

        layers = self.model.forward(ids[0], step.positions[0], attend, self._interventions)
        for layer, states in layers:
            if self.tap:
                self.tap.see(layer, states)
        return self.model.logits(states[step.last_tokens])
