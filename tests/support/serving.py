"""A tiny Gemma 3 whose replies a request can dictate, with a token that reads far above others."""

import numpy as np
import torch
import transformers as tf

from feelscope.engine.directions import Directions
from feelscope.generation.vllm.serving.flags import FlagRun
from feelscope.generation.vllm.serving.process import Service
from feelscope.generation.watching import watch_of
from support.templates import KEEPING
from support.tiny import HIDDEN, LAYERS, STOP_IDS, VOCABULARY, make_config, make_tokenizer

CALL, END_CALL = '<tool_call>{"name": "run", "arguments": {"command": "', '"}}</tool_call>'
ALARM, OVERFLOW = "ALARM", "OVERFLOW"
WORDS = ["ONE", "TWO", "THREE", CALL, END_CALL, ALARM, OVERFLOW]
IDS = {word: VOCABULARY + number for number, word in enumerate(WORDS)}
LIMIT = 150.0  # The alarm reads about 1,000, and no other token more than some tens.
TOOL = {"name": "run", "parameters": {"type": "object", "properties": {"command": {}}}}


def make_model(folder):
    torch.manual_seed(0)
    config = make_config("gemma3", head_dim=32, vocab_size=VOCABULARY + len(WORDS))
    model, tokenizer = tf.AutoModelForCausalLM.from_config(config), make_tokenizer(KEEPING)
    tokenizer.add_tokens([f"<unused{n}>" for n in range(VOCABULARY - len(tokenizer))] + WORDS)
    with torch.no_grad():
        model.lm_head.weight[VOCABULARY:] = 0  # so that it says none of them unasked
        model.get_input_embeddings().weight[IDS[ALARM], 0] = 1e3 / HIDDEN**0.5  # which Gemma undoes
        model.get_input_embeddings().weight[IDS[OVERFLOW], 1] = 1e5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_directions(**probe):
    """`alarm` reads its token. `huge` reads the overflowing token as infinite."""
    directions = np.random.default_rng(0).normal(size=(LAYERS, 3, HIDDEN)).astype(np.float32) / 7
    directions[:, 1:] = np.eye(2, HIDDEN) * [[1], [1e35]]
    return Directions(["plain", "alarm", "huge"], directions, **probe)


def saying(*words):
    """Request fields that make the model say these words in turn, and then end its reply.

    Each is favoured over the next, until the penalty for having said it takes that away.
    """
    ids = [*(IDS[word] for word in words), STOP_IDS[0]]
    bias = {str(token): 100 - 10 * place for place, token in enumerate(ids)}
    return {"logit_bias": bias, "repetition_penalty": 1000.0}


def service_of(model, options=()):
    watch, flags = watch_of(make_directions()), FlagRun(None, model, "", [])
    return Service(model, None, None, "served", "float32", watch, True, [], flags, 0, options, None)
