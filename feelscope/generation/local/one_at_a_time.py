"""Generation through transformers' own `generate`, for the models that the batcher cannot run."""

from collections.abc import Collection
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, GenerationConfig

from feelscope.engine.transformers_pass.probe import EXACT, ROUNDED, TEXT
from feelscope.errors import UserError
from feelscope.generation.local.batcher import Batcher, Generation
from feelscope.generation.local.sampler import sample
from feelscope.generation.local.slots import attend
from feelscope.models.architecture import read_architecture
from feelscope.models.checkpoint import Checkpoint

ON_TRIAL = "feelscope_rows_on_trial"


class OneAtATime(Batcher):
    """A batcher whose every step writes one whole reply, through `generate`."""

    def __init__(self, model: Any, stop_ids: Collection[int]) -> None:
        super().__init__(model, stop_ids)
        model.generation_config = GenerationConfig()  # without the checkpoint's penalties

    @torch.no_grad()
    def step(self) -> list[Generation]:
        row, ended = self.waiting.popleft(), False

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal ended
            if not ended:  # `generate` may run a step ahead of its check for the end.
                readings = self.tap.readings()()[0] if self.tap else None
                ended = row.take(sample(logits, [row.sampler])[0], readings, self.stop_ids)
            only = torch.full_like(logits, -torch.inf)
            only[0, row.ids[-1]] = 0
            return only

        def has_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full([1], ended, device=ids.device)

        prompt = torch.tensor([row.ids], device=self.model.device)
        if self.tap:
            self.tap.begin(torch.tensor([-1], device=self.model.device))
        try:
            self.model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=row.end - row.start + bool(self.tap),
                eos_token_id=sorted(self.stop_ids) or None,
                pad_token_id=min(self.stop_ids, default=0),
                logits_processor=[choose],
                stopping_criteria=[has_ended],
            )
        except torch.OutOfMemoryError as error:
            raise UserError("One conversation does not fit in the GPU's memory.") from error
        return [row]


def can_batch(model: Any, checkpoint: Checkpoint) -> bool:
    """Whether the batcher gives the logits of the model, which has eager attention."""
    with suppress(UserError):
        read_architecture(checkpoint.config)  # the native families need no trial
        return True
    config = checkpoint.config
    kinds = set(getattr(config, "layer_types", None) or [])
    rope = str(getattr(config, "rope_parameters", ""))
    # These show only far into a text: chunked attention, and frequencies that follow its length.
    shows_late = kinds - {"full_attention", "sliding_attention"} or "long_" in rope
    if shows_late or not model.is_backend_compatible():
        return False
    ids = checkpoint.tokenizer(TEXT)["input_ids"][: min(24, checkpoint.context)]
    with torch.no_grad():
        wanted = model(input_ids=torch.tensor([ids], device=model.device)).logits[0, -4:].float()
    model.set_attn_implementation(ON_TRIAL)
    try:
        found = Batcher(model, ()).last_logits(ids, len(wanted))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model's code, or the batcher's refusal of sinks and soft caps
        return False
    finally:
        model.set_attn_implementation("eager")
    bounds = EXACT if model.dtype == torch.float32 and not checkpoint.quantization else ROUNDED
    return bool(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() <= bounds.typical)


def _attend_on_trial(*inputs: Any, **options: Any) -> tuple[Tensor, None]:
    """Attend as the batcher does, but refuse a model whose window is only in its mask. The batcher
    takes its window from a keyword, and a short text would not show the difference."""
    mask = inputs[4] if len(inputs) > 4 else options["attention_mask"]
    if mask.window != options.get("sliding_window"):
        raise NotImplementedError("The mask has another window.")
    return attend(*inputs, **options)


AttentionInterface.register(ON_TRIAL, _attend_on_trial)
AttentionMaskInterface.register(
    ON_TRIAL, lambda **mask: SimpleNamespace(window=mask.get("local_size"))
)
