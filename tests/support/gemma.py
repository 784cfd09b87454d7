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


def make_multimodal_checkpoint(folder, family):
    """The vision tower is deeper than the text model, so that it could be mistaken for it."""
    torch.manual_seed(0)
    text = make_config(family, tie_word_embeddings=True)
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
    }
    if family == "gemma3":
        vision |= {"image_size": 28, "patch_size": 14}
        config = tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
        model = tf.Gemma3ForConditionalGeneration(config)
    else:
        vision |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
        config = tf.Gemma4Config(text_config=text, vision_config=vision, audio_config=None)
        model = tf.Gemma4ForConditionalGeneration(config)
    randomise(model).to(torch.bfloat16).save_pretrained(folder, max_shard_size="100KB")
    make_gemma_tokenizer().save_pretrained(folder)
    return str(folder)
