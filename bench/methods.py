"""Ways of reading a workload. Each loads its model, and returns the call to time."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from bench.workload import Subject, Workload, write_synthetic
from feelscope.engine.device import DTYPES, default_device
from feelscope.engine.reading import Span
from feelscope.experiment.projecting.job import Job, Request
from feelscope.experiment.projecting.merging import merge_sets
from feelscope.experiment.projecting.projector import Projector
from feelscope.experiment.projecting.running import tasks
from feelscope.experiment.projecting.source import Source
from feelscope.experiment.projecting.stream import stream
from feelscope.experiment.projecting.tokenising import check_template
from feelscope.progress import progress

Call = Callable[[], object]


def engine(workload: Workload) -> Call:
    subject = workload.subject
    model, sets = subject.load(), {"set": workload.directions}
    projector = Projector(model, subject.chat, subject.checkpoint.context, sets, subject.max_tokens)
    warm_up = write_synthetic(workload.path.with_name("warm-up.jsonl"), subject.words, 1, 3, 200)
    file_to_hdf5(replace(workload, path=warm_up), projector)()
    return file_to_hdf5(workload, projector)


def plan(workload: Workload) -> Job:
    folder, subject = Path(tempfile.mkdtemp(dir=workload.path.parent)), workload.subject
    request = Request({"set": workload.directions}, subject.dtype)
    return Job(Source(workload.path), subject.checkpoint.name, folder, request)


def file_to_hdf5(workload: Workload, projector: Projector) -> Call:
    """All that `project` does once the model and its tokenizer are loaded."""
    job = plan(workload)

    def call() -> list[Path]:
        numbers = list(job.missing)
        for _, block in Source(workload.path).blocks(numbers):
            check_template(block, workload.subject.chat)
        job.begin()
        with progress("", 0) as advance:
            stream(projector, tasks([(job, numbers)]), advance)
        return merge_sets(job.layout, ["set"])

    return call


def forward_only(workload: Workload) -> Call:
    """The same packs, made beforehand, with nothing projected or written."""
    subject, source = workload.subject, Source(workload.path)
    model = subject.load()
    projector = Projector(model, subject.chat, subject.checkpoint.context, {}, subject.max_tokens)
    everything = [(plan(workload), list(range(len(source.digests))))]
    packs = [pack for task in tasks(everything) for pack in projector.prepare(task).packs]
    list(model.run(model.pack(workload.sequences[:1])[0]))
    return lambda: [len(list(model.run(pack))) for pack in packs]


class Hooked:
    """transformers with SDPA and no LM head. Hooks pool and project on the device, as we do."""

    def __init__(self, workload: Workload) -> None:
        self._device = default_device()
        self._decoder = load_decoder(workload.subject)
        self._directions = torch.tensor(workload.directions.directions, device=self._device)
        self._center = torch.tensor(workload.directions.center, device=self._device)
        for layer, block in enumerate(self._decoder.layers):
            block.register_forward_hook(partial(self._project, layer))

    def read(self, spans: list[Span]) -> Tensor:
        """One pass over the last span, reading every span's positions in it."""
        self._spans, self._found = spans, list[Tensor]()
        tokens = torch.tensor(spans[-1].tokens, device=self._device)
        with torch.inference_mode():
            self._decoder(tokens[None].long(), use_cache=False)
        return torch.stack(self._found, dim=2)

    def _project(self, layer: int, _block: Any, _inputs: Any, output: Tensor) -> None:
        pooled = []
        for tokens, prompt in self._spans:
            rows = output[0, prompt - 1 : len(tokens)].float()
            pooled.append(torch.stack([rows[0], rows[-1], rows[1:].mean(dim=0)]))
        self._found.append((torch.stack(pooled) - self._center[layer]) @ self._directions[layer].T)


def load_decoder(subject: Subject) -> Any:
    options: dict[str, Any] = {"dtype": DTYPES[subject.dtype], "attn_implementation": "sdpa"}
    if subject.random:
        with default_device():
            return AutoModel.from_config(subject.checkpoint.config, **options).eval()
    subject.checkpoint.weight_files()
    model = AutoModel.from_pretrained(subject.checkpoint.folder, **options)
    return getattr(model, "language_model", model).to(default_device())


def transformers_passes(workload: Workload, per_turn: bool) -> Call:
    """It is handed its tokens, and writes nothing."""
    hooked = Hooked(workload)
    passes = workload.conversations
    if per_turn:
        passes = [[span] for spans in passes for span in spans]
    hooked.read(passes[0][:1])
    return lambda: torch.cat([hooked.read(spans) for spans in passes]).cpu()


def vllm_prefill(workload: Workload, engine_args: dict[str, Any]) -> Call:
    """Plain prefill with the prefix cache on. It captures nothing."""
    from vllm import LLM, SamplingParams

    subject = workload.subject
    settings = {
        "load_format": "dummy" if subject.random else "auto",
        "dtype": subject.dtype,
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "max_model_len": max(map(len, workload.sequences)) + 1,
    }
    subject.checkpoint.weight_files()
    llm = LLM(str(subject.checkpoint.folder), **(settings | engine_args))
    prompts = [{"prompt_token_ids": tokens.tolist()} for tokens in workload.sequences]
    prefill = partial(
        llm.generate, sampling_params=SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False
    )
    prefill(prompts[:1])
    llm.reset_prefix_cache()
    return partial(prefill, prompts)
