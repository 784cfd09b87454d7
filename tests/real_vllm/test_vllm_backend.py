import weakref

import pytest

from feelscope.engine.generation.backends import BackendSpec
from feelscope.engine.generation.base import Request, Sampling, converse
from support.generation import (
    QUESTIONS,
    ask,
    check_greedy,
    check_sweep,
    greedy_reference,
    interventions,
    replies,
)
from support.tiny import make_checkpoint

NO_CHANGE = interventions([("add", "calm", 1, 0), ("add", "calm", 1, 0), ("add", "calm", 3, 0)])


def model_folder(tmp_path, family):
    # vLLM's attention takes no head smaller than this.
    sizes = {"head_dim": 32} | ({"global_head_dim": 64} if family == "gemma4" else {})
    return make_checkpoint(tmp_path / family, family, **sizes)


def start(folder, engine_args, steering=()):
    return BackendSpec(folder, "vllm", "float32", vllm_args=engine_args).open(steering)


def count_cache_hits(backend):
    hits, step = [], backend.engine.step

    def watched():
        outputs = step()
        hits.extend(output.num_cached_tokens for output in outputs)
        return outputs

    backend.engine.step = watched
    return hits


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4"])
def test_steering_equals_a_plain_hook_without_a_restart(tmp_path, engine_args, family):
    folder = model_folder(tmp_path, family)
    with start(folder, engine_args, NO_CHANGE) as backend:
        engine = backend.engine
        check_sweep(backend, folder, cap=6)
        assert backend.engine is engine


def test_the_users_engine_arguments_cannot_switch_steering_off(tmp_path, engine_args):
    folder = model_folder(tmp_path, "llama")
    with start(folder, engine_args | {"additional_config": {"mine": 1}}, NO_CHANGE) as backend:
        check_greedy(backend, folder, [("add", "desperate", 1, 0.6)], cap=6)


def test_steering_survives_compilation_and_its_cache(tmp_path, engine_args, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    folder, compiled = model_folder(tmp_path, "gemma3"), engine_args | {"enforce_eager": False}
    with start(folder, compiled) as backend:
        check_greedy(backend, folder, cap=6)  # compiled with no hooks first
        backend.steer(NO_CHANGE)
        check_sweep(backend, folder, cap=6)
        late = []
        block = backend.engine.model_executor.driver_worker.get_model().model.layers[0]
        block.register_forward_hook(lambda *_: late.append(1))
        replies(backend, [ask("Hi", cap=2)])
        assert not late  # so the model really ran compiled
    with start(folder, compiled, NO_CHANGE) as backend:
        check_greedy(backend, folder, [("add", "desperate", 1, 0.6)], cap=6)


def test_turns_overlap_share_the_cache_and_repeat_by_seed(tmp_path, engine_args):
    folder, ended = model_folder(tmp_path, "llama"), []

    def dialogue(name, cap):
        messages = [{"role": "user", "content": QUESTIONS[1] + name}]
        for turn in (1, 2):
            reply = yield Request(list(messages), Sampling(0, cap), seed=0)
            assert reply.reply_ids == greedy_reference(folder, reply.prompt_ids, cap)
            ended.append((name, turn))
            messages += [{"role": "assistant", "content": reply.text}]
            messages += [{"role": "user", "content": "No"}]

    with start(folder, engine_args) as backend:
        hits = count_cache_hits(backend)
        list(converse(backend, [dialogue("quick", 2), dialogue("slow", 16)]))
        assert ended.index(("quick", 2)) < ended.index(("slow", 1))
        assert max(hits) >= 32

        sampled = [ask("Hi", cap=5, temperature=1, seed=seed) for seed in (1, 2)]
        one, two = replies(backend, sampled)
        assert [two] == replies(backend, sampled[1:]) != [one]
        model = weakref.ref(backend.engine.model_executor.driver_worker.get_model())
    assert model() is None
