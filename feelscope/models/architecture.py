"""What the native forward pass needs to know of a model, read from its config.

To add a family, add its row to `FAMILIES` and a tiny config to `tests/support/tiny.py`. A config
feature that would change the maths sends the model to the transformers engine.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from feelscope.errors import UserError

Rope = tuple[float, ...]  # radians per position, for each pair (j, j + head_dim / 2)


@dataclass(frozen=True)
class Family:
    norm_offset: float = 0.0  # added to each stored norm weight
    output_norms: bool = False  # attention's and the MLP's outputs are normed before the add
    qk_norm: bool = False
    v_norm: bool = False
    qkv_bias: bool = False
    scaled_embedding: bool = False
    layer_scalar: bool = False
    attention_scale: float | None = None  # None: by the head size


FAMILIES = {
    "llama": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
    "gemma3_text": Family(norm_offset=1.0, output_norms=True, qk_norm=True, scaled_embedding=True),
    "gemma4_text": Family(
        output_norms=True,
        qk_norm=True,
        v_norm=True,
        scaled_embedding=True,
        layer_scalar=True,
        attention_scale=1.0,
    ),
}
Activation = Literal["gelu_tanh", "silu"]
ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu_tanh", "silu": "silu"}

# Each of these changes the maths when it is set, in a way that the forward pass does not follow.
UNSUPPORTED = (
    "quantization_config",
    "attention_bias",
    "mlp_bias",
    "attn_logit_softcapping",
    "hidden_size_per_layer_input",
    "num_kv_shared_layers",
)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    scale: float
    rope: Rope
    v_from_k: bool  # there is no V matrix: V is K before its norm and rotation

    @property
    def qkv_width(self) -> int:
        return self.head_dim * (self.heads + self.kv_heads * (1 if self.v_from_k else 2))


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocabulary: int
    hidden: int
    mlp_width: int
    activation: Activation
    eps: float
    layers: tuple[Attention, ...]
    experts: Experts | None
    tied_head: bool
    logit_cap: float | None

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.hidden) if self.family.scaled_embedding else 1.0


def read_architecture(config: Any) -> Architecture:
    """Read a transformers text config, and refuse by name anything that is unsupported."""
    if config.model_type not in FAMILIES:
        raise UserError(f"Models of type {config.model_type!r} are not supported.")
    family = FAMILIES[config.model_type]
    _refuse_unsupported(config)
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in ACTIVATIONS:
        raise UserError(f"The activation {activation!r} is not supported.")
    experts = None
    if getattr(config, "enable_moe_block", False):
        experts = Experts(config.num_experts, config.top_k_experts, config.moe_intermediate_size)
    return Architecture(
        family=family,
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        mlp_width=config.intermediate_size,
        activation=ACTIVATIONS[activation],
        eps=config.rms_norm_eps,
        layers=tuple(_attention(config, family, i) for i in range(config.num_hidden_layers)),
        experts=experts,
        tied_head=config.tie_word_embeddings,
        logit_cap=getattr(config, "final_logit_softcapping", None),
    )


def _refuse_unsupported(config: Any) -> None:
    found = [name for name in UNSUPPORTED if getattr(config, name, None)]
    # "vision" concerns image tokens only.
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        found.append("use_bidirectional_attention")
    if found:
        raise UserError(f"The model's config sets {', '.join(found)}, which is not supported.")


def _attention(config: Any, family: Family, layer: int) -> Attention:
    kinds = getattr(config, "layer_types", None)
    kind = kinds[layer] if kinds else "full_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise UserError(f"The layer type {kind!r} is not supported.")
    own = config.per_layer_config[layer]  # Gemma 4's global layers have heads of their own
    heads = own.num_attention_heads
    head_dim = getattr(own, "head_dim", None) or config.hidden_size // heads
    return Attention(
        heads=heads,
        kv_heads=own.num_key_value_heads,
        head_dim=head_dim,
        window=config.sliding_window if kind == "sliding_attention" else None,
        scale=family.attention_scale or getattr(config, "query_pre_attn_scalar", head_dim) ** -0.5,
        rope=_read_rope(config.rope_parameters.get(kind, config.rope_parameters), head_dim),
        v_from_k=kind == "full_attention" and getattr(config, "attention_k_eq_v", False),
    )


def _read_rope(parameters: dict[str, Any], head_dim: int) -> Rope:
    """The rotary frequencies, in float32 like transformers': far into a text, one bit shows."""
    kind = parameters.get("rope_type", "default")
    share = parameters.get("partial_rotary_factor") or 1.0
    if kind not in ("default", "linear", "proportional", "llama3"):
        raise UserError(f"The rope_type {kind!r} is not supported.")
    if share != 1.0 and kind != "proportional":
        raise UserError(f"partial_rotary_factor is not supported with the rope_type {kind!r}.")
    frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    frequencies[int(share * head_dim // 2) :] = 0
    if kind == "llama3":
        frequencies = _slow_long_waves(frequencies, parameters)
    elif kind != "default":
        frequencies /= parameters.get("factor", 1.0)
    return tuple(frequencies.tolist())


def _slow_long_waves(frequencies: Tensor, parameters: dict[str, Any]) -> Tensor:
    """Llama 3 scales only the waves that turn few times within its original context."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / parameters["factor"] + kept * frequencies
