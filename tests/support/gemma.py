"""Tiny models in the form that Gemma is published in: multimodal, sharded, in bfloat16."""

import torch
import transformers as tf

from support.tiny import SPECIAL, STRICT_TEMPLATE, make_config, randomise


def make_gemma_tokenizer():
    """Gemma's own class: spaces become ▁, and unknown characters fall back to byte tokens."""
    merges = [("h", "e"), ("l", "l"), ("▁", "t"), ("\n", "\n"), ("he", "ll"), ("hell", "o")]
    tokens = [*SPECIAL, "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"▁\nhelowrngtaisu", *map("".join, merges)]
    return tf.GemmaTokenizer(
        vocab={token: number for number, token in enumerate(tokens)},
        merges=merges,
        extra_special_tokens=["<start_of_turn>", "<end_of_turn>"],
        chat_template=STRICT_TEMPLATE,
    )


def make_multimodal_checkpoint(folder, family, **changes):
    """The vision tower is deeper than the text model, so that it could be mistaken for it."""
    torch.manual_seed(0)
    text = make_config(family, **{"tie_word_embeddings": True} | changes)
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
    }
    parts = {"text_config": text, "vision_config": vision}
    parts["tie_word_embeddings"] = text.tie_word_embeddings
    if family == "gemma3":
        vision |= {"image_size": 28, "patch_size": 14}
        config = tf.Gemma3Config(**parts, mm_tokens_per_image=4)
        model = tf.Gemma3ForConditionalGeneration(config)
    else:
        vision |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
        config = tf.Gemma4Config(**parts, audio_config=None)
        model = tf.Gemma4ForConditionalGeneration(config)
    randomise(model).to(torch.bfloat16).save_pretrained(folder, max_shard_size="100KB")
    make_gemma_tokenizer().save_pretrained(folder)
    return str(folder)


def make_text_only_copy(multimodal, folder):
    """The same text model, saved with no vision tower, as some people publish a Gemma."""
    whole = tf.AutoModelForCausalLM.from_pretrained(multimodal, dtype="float32")
    text = tf.AutoModelForCausalLM.from_config(whole.config.text_config, dtype=torch.float32)
    text.model, text.lm_head = whole.get_decoder(), whole.lm_head
    text.save_pretrained(folder)
    make_gemma_tokenizer().save_pretrained(folder)
    return str(folder)
