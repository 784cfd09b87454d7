"""The vLLM baseline: plain prefill, which captures nothing."""

import itertools
import os
from typing import Any

import numpy as np

from bench.record import Measurement
from bench.workload import Workload

RANDOM_WEIGHTS = {"load_format": "random", "worker_extension_cls": "bench.vllm_weights.Registered"}


class Prefill:
    """A running engine. It takes all of a GPU's memory, until it is closed."""

    def __init__(self, workload: Workload, engine_args: dict[str, Any]) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        from vllm import LLM, SamplingParams

        timed_model, needed = workload.timed_model, leaves(workload.sequences)
        settings = {
            "dtype": timed_model.dtype,
            "skip_tokenizer_init": True,
            "language_model_only": True,
            "enable_prefix_caching": True,
            # By default sliding layers keep few prefixes, and not those where Gemma 4's turns part.
            "prefix_cache_retention_interval": None,
            "max_model_len": max(map(len, needed)) + 1,
        } | (RANDOM_WEIGHTS if timed_model.random else {})
        timed_model.checkpoint.weight_files()
        self.llm = LLM(str(timed_model.checkpoint.folder), **(settings | engine_args))
        self.prompts = [{"prompt_token_ids": tokens.tolist()} for tokens in needed]
        self._sampling = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        self._generate(self.prompts)  # so that no kernel is compiled while it is timed
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not clear its prefix cache after warming up.")

    def __call__(self) -> Measurement:
        outputs = self._generate(self.prompts)
        cached = sum(output.num_cached_tokens for output in outputs)
        asked = sum(len(output.prompt_token_ids) for output in outputs)
        return {"cached tokens": cached, "computed tokens": asked - cached}

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    def _generate(self, prompts: list[dict[str, list[int]]]) -> Any:
        return self.llm.generate(prompts, self._sampling, use_tqdm=False)


def leaves(sequences: list[np.ndarray]) -> list[np.ndarray]:
    """Without those that the next one continues: its prefill computes them anyway."""
    pairs = itertools.pairwise(sequences)
    ended = [ids for ids, after in pairs if not np.array_equal(ids, after[: len(ids)])]
    return [*ended, sequences[-1]]
