"""Random LoRA adapters, made and applied by peft alone."""

import json
import re
from pathlib import Path

import peft
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from support.gemma import make_multimodal_checkpoint, make_text_only_copy

DECODERS = {"text": "model", "multimodal": "model.language_model", "old": "language_model.model"}


def write_adapter(base, folder, *, merged=None, seed=0, **settings):
    """Returns the adapter's folder, or that of peft's merged copy if one is asked for."""
    torch.manual_seed(seed)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    model = peft.get_peft_model(
        tf.AutoModelForCausalLM.from_pretrained(base, dtype="float32"),
        peft.LoraConfig(**usual | settings),
    )
    for weight in model.parameters():
        if weight.requires_grad:  # as training would, since a new adapter changes nothing
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if merged:
        model.merge_and_unload().save_pretrained(merged)
        tf.AutoTokenizer.from_pretrained(base).save_pretrained(merged)
    return str(merged or folder)


def by_peft(base, adapter, device="cpu"):
    model = tf.AutoModelForCausalLM.from_pretrained(
        base, dtype="float32", attn_implementation="eager"
    )
    return peft.PeftModel.from_pretrained(model.to(device), adapter).eval()


def edit_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_crossed(folder, family, trained_on, used_on, settings=(), **sizes):
    """An adapter that was trained on one form of a Gemma and names another as its base, and peft's
    merged copy of the first. Its config has whole names of modules, as its keys do."""
    forms = {"multimodal": make_multimodal_checkpoint(folder / "multimodal", family, **sizes)}
    forms["text"] = make_text_only_copy(forms["multimodal"], folder / "text")
    form = "text" if trained_on == "text" else "multimodal"
    layers, adapter = f"{DECODERS[form]}.layers", folder / "adapter"
    usual = {
        "target_modules": rf"{layers}\..*_proj" + "|.*vision.*fc1",
        "rank_pattern": {f"^{layers}.1.mlp.down_proj": 2},
        "alpha_pattern": {f"^{layers}.0.self_attn.o_proj": 30},
    }
    merged = write_adapter(forms[form], adapter, merged=folder / "merged", **usual | dict(settings))
    if trained_on == "old":  # as transformers named Gemma 3's modules before 4.52
        config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
        new, old = re.escape(DECODERS["multimodal"]), DECODERS["old"]
        config.write_text(re.sub(new, old, config.read_text()))
        save_file({re.sub(new, old, k): x.clone() for k, x in load_file(weights).items()}, weights)
    edit_config(adapter, base_model_name_or_path=forms[used_on])
    return str(adapter), merged
