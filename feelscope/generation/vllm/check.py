"""A watched engine's first job: to read a text as our own forward pass has read it.

Several requests are made to write overlapping parts of that text, so each compared reading comes
from a decoding step. They end one by one, so those steps replay graphs of several sizes, padded
and not, and the rows of one step are all at different tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from feelscope.device import free_memory
from feelscope.engine.loading import load_model
from feelscope.engine.parity import last_path_states
from feelscope.errors import UserError
from feelscope.generation.watching import Watch
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint

QUESTION = "How is the puzzle going?"
ANSWER = (
    " Badly, I am afraid! Seven times twelve gave 84, which was wrong again. Still, the morning "
    "is calm, my tea is warm, and one more careful try (with fractions, perhaps?) may solve it."
)
PARTS = [slice(2 * number, 4 + 5 * number) for number in range(6)]  # of the answer's tokens
STEPS = 3  # from the end of one part to that of the next, and so with one size of graph
# The error over that many tokens, in standard deviations of the text's readings at that layer.
# Wrong tokens are off by about 1.4. In bfloat16, a real model's worst token was off by 0.16.
FLOAT32, ROUNDED, QUANTISED = 0.05, 0.5, 0.8


@dataclass(frozen=True)
class LiveCheck:
    prompt: list[int]
    answer: list[int]
    layers: list[int]
    expected: np.ndarray  # the answer's readings, [token, layer, direction]
    dtype: str  # in which they were taken

    def requests(self, key: str) -> list[tuple[list[int], Any]]:
        """Prompts and their SamplingParams, to be submitted together. `key` lifts the limits."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        def writing(ids: list[int]) -> Any:
            return SamplingParams(
                temperature=0,
                max_tokens=len(ids),
                trace_decode_token_ids=ids,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
                extra_args={key: []},
            )

        return [(self.prompt + self.answer[: x.start], writing(self.answer[x])) for x in PARTS]

    def verify(self, outputs: Sequence[Any], config: Any) -> None:
        """Refuse the engine of this VllmConfig, unless its outputs have the expected readings."""
        tolerance = self._tolerance(config)
        spread = np.sqrt(self.expected.var(axis=0).mean(axis=1))
        for part, output in zip(PARTS, outputs, strict=True):
            if list(output.token_ids) != self.answer[part] or output.routed_experts is None:
                raise _refusal(f"it did not read the check's text ({output.stop_reason})")
            squares = np.square(output.routed_experts - self.expected[part]).mean(axis=2)
            errors = np.sqrt(sliding_window_view(squares, STEPS, axis=0).mean(axis=2).max(axis=0))
            for layer, error, usual in zip(self.layers, errors, spread, strict=True):
                if not error <= tolerance * usual:
                    raise _refusal(
                        f"at layer {layer} they are {error:.2g} from those of a plain pass, "
                        f"which vary by {usual:.2g}"
                    )

    def _tolerance(self, config: Any) -> float:
        """vLLM's own options may round more than the dtype that we asked for."""
        model, cache = config.model_config, config.cache_config.cache_dtype
        if model.quantization or cache not in ("auto", "float16", "bfloat16"):
            return QUANTISED
        exact = (self.dtype, model.dtype, cache) == ("float32", torch.float32, "auto")
        return FLOAT32 if exact else ROUNDED


def expected_readings(checkpoint: Checkpoint, dtype: str, watch: Watch) -> LiveCheck:
    """Read the check's text, unsteered. Do it before vLLM starts, and takes the GPU's memory."""
    chat = Chat(checkpoint, documents=True)  # a server may have a base model, with no template
    question, answer = chat.document([QUESTION, ANSWER])
    prompt, answer = chat.start + question, answer[: PARTS[-1].stop]
    # One pass needs each layer once, so the weights stream. Quantised ones cannot.
    options: dict[str, Any] = {"kernels": "torch", "stream_weights": not checkpoint.quantization}
    model = load_model(checkpoint, dtype=dtype, depth=max(watch.layers) + 1, **options)
    states = last_path_states(model, [prompt + answer])[watch.layers, len(prompt) :].numpy()
    del model
    free_memory()
    pairs = zip(states, map(watch.directions.at, watch.layers), strict=True)
    expected = np.stack([(x - center) @ directions.T for x, (directions, center) in pairs], axis=1)
    return LiveCheck(prompt, answer, watch.layers, expected, dtype)


def _refusal(why: str) -> UserError:
    return UserError(
        f"vLLM's live readings fail their check: {why}. "
        "Try vLLM's enforce_eager, or --backend transformers."
    )
