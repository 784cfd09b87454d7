"""Real model shapes with no download: a config, a stand-in tokenizer and random weights.

The figures are from each model's published config.json.
"""

import itertools
import string
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from feelscope.engine.fused_weights import Shapes, tensor_shapes
from feelscope.models.architecture import Architecture


def _sizes(layers: int, hidden: int, mlp: int, heads: int, kv: int, dim: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": dim,
        "tie_word_embeddings": True,
    }


GEMMA3 = {
    "model_type": "gemma3_text",
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "sliding_window": 1024,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
MOE = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
# Its context is really 8,192, a little under eight turns of 1,000 tokens. Speed does not care.
SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 131072}
# Not real models: they rehearse a benchmark on a CPU in seconds.
TINY = _sizes(2, 64, 128, 4, 2, 16) | {
    "vocab_size": 1024,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
TINY_GEMMA4 = GEMMA4 | TINY | {"global_head_dim": 32, "num_global_key_value_heads": 1}
TINY_MOE = MOE | {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
# 26B A4B at an eighth of its width, with all its layers and experts.
NARROW_MOE = _sizes(30, 352, 264, 4, 2, 64) | {
    "vocab_size": 1024,
    "moe_intermediate_size": 88,
    "global_head_dim": 128,
    "num_global_key_value_heads": 1,
}

SHAPES: dict[str, dict[str, Any]] = {
    "gemma-3-12b": GEMMA3 | _sizes(48, 3840, 15360, 16, 8, 256),
    "half-gemma-3-12b": GEMMA3 | _sizes(24, 3840, 15360, 16, 8, 256),
    "gemma-3-27b": GEMMA3 | _sizes(62, 5376, 21504, 32, 16, 128) | {"query_pre_attn_scalar": 168},
    "gemma-4-31b": GEMMA4
    | _sizes(60, 5376, 21504, 32, 16, 256)
    | {"num_global_key_value_heads": 4},
    "gemma-4-26b-a4b": (
        GEMMA4 | MOE | _sizes(30, 2816, 2112, 16, 8, 256) | {"num_global_key_value_heads": 2}
    ),
    "narrow-gemma-4-moe": GEMMA4 | MOE | NARROW_MOE,
    "smollm2-135m": SMOLLM2 | _sizes(30, 576, 1536, 9, 3, 64),
    # For vLLM on a CPU, which takes no smaller head, and is slow to sample from many tokens.
    "small-gemma-3": GEMMA3 | _sizes(12, 512, 2048, 4, 2, 64) | {"vocab_size": 1024},
    "tiny-gemma-3": GEMMA3 | TINY,
    "tiny-gemma-4": TINY_GEMMA4,
    "tiny-gemma-4-moe": TINY_GEMMA4 | TINY_MOE,
}

TEMPLATE = (
    "<bos>{% for m in messages %}{{ '<turn>' + m.role + '\\n' + m.content | trim + '<end>\\n' }}"
    "{% endfor %}{{ '<turn>assistant\\n' }}"
)
# Gemma 4's live prompt ends in a block that the history lacks, so each reply is read twice.
EMPTY_THOUGHT = "{{ '<thought>\\n<thought>' }}"


def make_config(shape: str, layers: int | None = None) -> Any:
    changes: dict[str, Any] = {"num_hidden_layers": layers} if layers else {}
    return transformers.AutoConfig.for_model(**(SHAPES[shape] | changes))


def write_stand_in(shape: str, folder: Path, layers: int | None = None) -> Path:
    """A model folder with everything but the weights."""
    config = make_config(shape, layers)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(folder)
    template = TEMPLATE + (EMPTY_THOUGHT if config.model_type == "gemma4_text" else "")
    stand_in_tokenizer(config.vocab_size, template).save_pretrained(folder)
    save_file({}, folder / "model.safetensors")  # vLLM reads its header, whatever it then loads
    return folder


def stand_in_tokenizer(size: int, template: str = TEMPLATE) -> Any:
    """Built like Gemma's, and as slow: BPE over whole turns, with no splitting into words."""
    special = ["<pad>", "<eos>", "<bos>", "<turn>", "<end>", "<thought>"]
    basic = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase]
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in range(1, 5))
    words = ("▁" + "".join(letters) for letters in itertools.chain(*spellings))
    merged = list(itertools.islice(words, size - len(basic)))
    vocabulary = {token: number for number, token in enumerate(basic + merged)}
    core = Tokenizer(models.BPE(vocabulary, [(x[:-1], x[-1]) for x in merged], byte_fallback=True))
    core.normalizer, core.decoder = normalizers.Replace(" ", "▁"), decoders.Replace("▁", " ")
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", chat_template=template
    )


class RandomTensors:
    """Weights of a usual size, made on the device. Zeros would let a GPU clock higher.

    Each is seeded by its name, so that all methods get the same ones, in any order.
    """

    def __init__(
        self, architecture: Architecture, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._architecture, self._device, self._dtype = architecture, device, dtype

    @property
    def shapes(self) -> Shapes:
        """Of all the tensors that a checkpoint with a tied head holds."""
        body = tensor_shapes(self._architecture, len(self._architecture.layers))
        return body | {"norm.weight": (self._architecture.hidden,)}

    def check(self, shapes: Shapes) -> None:
        """Any tensor can be made."""

    def get(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        if len(shape) > 1:
            return tensor.normal_(std=0.02, generator=generator)
        family = self._architecture.family
        tensor.uniform_(0.9, 1.1, generator=generator)  # gains of 1 would hide a forgotten one
        if name.endswith("q_norm.weight") and family.attention_scale:
            tensor *= shape[0] ** -0.5  # Gemma 4 leaves it to this gain to scale the scores
        return tensor - family.norm_offset
