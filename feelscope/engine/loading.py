"""From a checkpoint to a model that is ready to run."""

import torch

from feelscope.engine.architecture import read_architecture
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.device import DTYPES, choose_dtype, choose_kernels, default_device
from feelscope.engine.model import Model
from feelscope.engine.selfcheck import require_sound_kernels
from feelscope.engine.tensors import StoredTensors
from feelscope.engine.weights import Weights
from feelscope.errors import UserError
from feelscope.kernels.registry import load_kernels


def load_model(
    checkpoint: Checkpoint, *, dtype: str = "auto", kernels: str = "auto", depth: int | None = None
) -> Model:
    """Load the first `depth` layers, by default all, onto the GPU if there is one."""
    architecture = read_architecture(checkpoint.config)
    device, dtype = default_device(), choose_dtype(dtype)
    chosen = load_kernels(choose_kernels(kernels, device, dtype))
    source = StoredTensors(checkpoint.weight_files(), device, checkpoint.name)
    try:
        if chosen.name == "triton" and device.type == "cuda":
            require_sound_kernels(architecture, device, DTYPES[dtype])
        weights = Weights(architecture, source, DTYPES[dtype], depth or len(architecture.layers))
    except torch.OutOfMemoryError:
        raise UserError(
            f"The weights of {checkpoint.name} in {dtype} do not fit in the GPU's free memory."
        ) from None
    return Model(architecture, weights, chosen)
