"""Lets the CUDA wheel of vLLM 0.35.0 run without a GPU, by patching its internals.

Import it before vllm, then pass ENGINE_ARGS to the engine. It covers causal text decoders, with or
without a sliding window.
"""

import os
from typing import Any

# These are read while vllm and triton are being imported.
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TRITON_INTERPRET="1",  # the model runner's Triton kernels run as NumPy
    CUDA_VISIBLE_DEVICES="",  # empty: vLLM keeps Triton on despite finding no driver
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # engine and worker stay in this process
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import sampler

from feelscope.generation.vllm.worker import Hooks

ENGINE_ARGS: dict[str, Any] = {
    "worker_cls": f"{__name__}.SteeredShimWorker",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**28,  # otherwise sized from the machine's RAM
    "compilation_config": {"custom_ops": ["none"]},  # plain-torch norms and rotary
    "kernel_config": {"enable_jit_warmup": False},
}


def store_kv(
    k: Tensor, v: Tensor, k_pages: Tensor, v_pages: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    """Scatter new keys and values into caches shaped [page, head, offset, dim]."""
    rows = (slots >= 0).nonzero().flatten()  # a negative slot marks padding
    size = k_pages.shape[2]
    page, offset = slots[rows] // size, slots[rows] % size
    k_pages[page, :, offset] = k[rows]
    v_pages[page, :, offset] = v[rows]


def attend(*, query: Tensor, output: Tensor, sliding_window: int, **arg: Any) -> None:
    """Causal attention over the paged cache, one request at a time."""
    extras = (arg["alibi_slopes"], arg["s_aux"], arg["dynamic_causal"])
    if arg["softcap"] or not arg["causal"] or any(x is not None for x in extras):
        raise NotImplementedError("no soft cap, ALiBi, sinks or non-causal attention")
    size = arg["key_cache"].shape[2]
    bounds = arg["query_start_loc"].tolist()
    for i, length in enumerate(arg["seq_lens"].tolist()):
        rows = slice(bounds[i], bounds[i + 1])
        first = length - (rows.stop - rows.start)  # position of the first query
        window = sliding_window if sliding_window > 0 else length
        seen = torch.arange(max(0, first - window + 1), length)
        page = arg["block_table"][i, seen // size]
        k, v = (arg[name][page, :, seen % size] for name in ("key_cache", "value_cache"))
        age = torch.arange(first, length)[:, None] - seen
        output[rows] = scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in (query[rows], k, v)),
            attn_mask=(age >= 0) & (age < window),
            scale=arg["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


class ShimWorker(CPUWorker):
    """vLLM's CPU worker, with stand-ins for the compiled ops that the wheel lacks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding
        _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        _cpu_ops.cpu_attn_reshape_and_cache = store_kv
        _cpu_ops.cpu_attention_with_kv_cache = attend
        topk_topp_sampler.HAS_TRITON = False  # this kernel fails in the interpreter
        sampler.get_num_nans = lambda logits: logits.isnan().sum(-1).int()  # and so does this
        super().__init__(*args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        # Warm-up skips attention, so its logits can be NaN, which the interpreter rejects.
        self.model_runner._dummy_sampler_run = lambda *_, **__: None


class SteeredShimWorker(Hooks, ShimWorker):
    pass
