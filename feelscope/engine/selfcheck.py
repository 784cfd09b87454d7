"""Checking the Triton kernels at a model's own shapes."""

import torch

from feelscope.engine.architecture import Architecture
from feelscope.errors import UserError, first_line
from feelscope.kernels.cases import Heads, Shape
from feelscope.kernels.selfcheck import SMALL, Comparison, compare_kernels

WAY_OUT = "Pass --kernels torch to run without the Triton kernels."


def kernel_shape(architecture: Architecture) -> Shape:
    family, experts = architecture.family, architecture.experts
    kinds = tuple(
        Heads(
            heads=x.heads,
            kv_heads=x.kv_heads,
            dim=x.head_dim,
            window=x.window,
            qk_norm=family.qk_norm,
            norm_v=family.v_norm,
            v_is_k=x.v_from_k,
        )
        for x in dict.fromkeys(architecture.layers)
    )
    return Shape(
        hidden=architecture.hidden,
        mlp=architecture.mlp_width,
        attention=kinds,
        activation=architecture.activation,
        experts=experts.count if experts else 0,
        expert_width=experts.width if experts else 0,
        top_k=experts.top_k if experts else 0,
    )


def check_kernels(
    architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> list[Comparison]:
    """The interpreter would take hours at a real model's shapes, so a CPU gets small ones."""
    shape = kernel_shape(architecture) if device.type == "cuda" else SMALL
    try:
        return compare_kernels(device, dtype, shape)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler's, the driver's or a missing C toolchain's
        raise UserError(f"The kernels do not run here: {first_line(error)} {WAY_OUT}") from error


def require_sound_kernels(
    architecture: Architecture, device: torch.device, dtype: torch.dtype
) -> None:
    if failed := [x for x in check_kernels(architecture, device, dtype) if not x.passed]:
        found = ", ".join(f"{x.kernel} (error {x.error:.2g})" for x in failed)
        raise UserError(f"These kernels disagree with their references here: {found}. {WAY_OUT}")
