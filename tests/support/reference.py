"""The independent reference: transformers with hooks, one sequence at a time."""

import functools

import torch
import transformers as tf


@functools.cache
def reference_model(folder, dtype=torch.float32):
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def reference_states(model, ids, steer=None):
    """Each block's output as float32 [layer, token, hidden]. `steer(layer, output)` alters it."""
    states = []

    def record(layer, _module, _inputs, output):
        output = output if steer is None else steer(layer, output)
        states.append(output[0].float().cpu())
        return output

    decoder = model.get_decoder()
    hooks = [
        block.register_forward_hook(functools.partial(record, layer))
        for layer, block in enumerate(decoder.layers)
    ]
    with torch.no_grad():
        decoder(torch.tensor([list(ids)], device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(states)


def relative_error(got, want):
    """The worst relative L2 error of any row. NaN anywhere counts as infinite.

    A bound taken from a layer's largest value would hide faults behind Gemma's one huge coordinate.
    """
    got, want = (torch.as_tensor(x).double().cpu() for x in (got, want))
    assert got.shape == want.shape
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    return errors.nan_to_num(float("inf")).max().item()
