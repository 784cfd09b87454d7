"""Live readings from the real engine, against the pass that `trace` runs on the same tokens."""

import gc
import tracemalloc
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from feelscope.engine.collecting import Span, pack_spans, read_spans
from feelscope.engine.loading import load_model
from feelscope.engine.taps import DeviceDirections, TokenTap
from feelscope.errors import UserError
from feelscope.generation.vllm import backend as vllm_backend
from feelscope.generation.vllm import watched
from feelscope.generation.vllm.backend import VllmBackend
from feelscope.generation.vllm.check import expected_readings
from feelscope.generation.vllm.process import Continuation
from feelscope.generation.watching import Limit, Watch
from feelscope.models.checkpoint import Checkpoint
from support.adapters import write_crossed
from support.generation import DIRECTIONS, QUESTIONS, ask, greedy_reference, interventions, replies
from support.reference import relative_error
from support.tiny import make_checkpoint

EVERY_LAYER = Watch(DIRECTIONS, [0, 1, 2, 3])
STEERING = interventions([("add", "calm", 1, 0.4), ("clamp", "desperate", 3, 20)])
# Prompts are chunked, and the cache holds 32 requests only until they need a second block.
CROWDED = {
    "max_num_seqs": 32,
    "max_num_batched_tokens": 512,
    "long_prefill_token_threshold": 16,
    "max_model_len": 96,
    "num_gpu_blocks_override": 70,
}


def open_backend(model, engine_args, watch=EVERY_LAYER, steering=()):
    options = {"engine_args": engine_args, "watch": watch, "interventions": steering}
    return VllmBackend(Checkpoint(model), "float32", concurrency=32, **options)


def traced(backend, prompt, reply, steering=()):
    model, watch = load_model(backend.checkpoint, dtype="float32"), backend.watching
    directions = DeviceDirections(watch.directions, model.kernels, model.device)
    tap = TokenTap(directions, watch.layers, len(reply))
    spans = [Span(prompt + reply, len(prompt), [np.arange(1) + len(prompt)], traced=len(prompt))]
    read_spans(model, spans, pack_spans(model, spans, None), [tap], steering)
    return tap.arrays()["tokens"]


def check_readings(backend, prompt, reply, readings, steering=()):
    assert len(readings) == len(reply)
    if reply:  # Each token's error is taken over all of its readings.
        expected = traced(backend, prompt, reply, steering).flatten(1)
        assert relative_error(readings.reshape(len(reply), -1), expected) <= 1e-4


def scheduler_of(backend):
    return backend.engine.engine.engine_core.engine_core.scheduler


def worker_of(backend):
    return backend.engine.engine.model_executor.driver_worker


def blocks_of(backend):
    return worker_of(backend).get_model().language_model.model.layers


def overlap_steps(patch):
    """Schedule each step before the last has ended, as vLLM does on a GPU and never on a CPU."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def overlapped(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    patch.setattr(type(current_platform), "check_and_update_config", staticmethod(overlapped))


@pytest.fixture(scope="class")
def backend(request, tmp_path_factory, engine_args):
    """A multimodal Gemma, in this process, which has passed the GPU's check. An eager one has an
    adapter, with which vLLM compiles nothing on a CPU."""
    family, compiled, overlapped = request.param
    folder, sizes = tmp_path_factory.mktemp(family), {"head_dim": 32, "tie_word_embeddings": False}
    sizes |= {"global_head_dim": 64} if family == "gemma4" else {}
    adapter, _ = write_crossed(folder, family, "text", "multimodal", **sizes)
    own = {"enforce_eager": not compiled, "async_scheduling": overlapped}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(folder / "cache"))
        patch.setattr(vllm_backend, "EngineProcess", lambda make, *_: make())
        patch.setattr(watched, "is_checked", lambda: True)
        if overlapped:
            overlap_steps(patch)
        arguments = engine_args | CROWDED | own
        model = str(folder / "multimodal") if compiled else adapter
        with open_backend(model, arguments, steering=STEERING) as opened:
            assert ("Async" in type(scheduler_of(opened)).__name__) == overlapped
            opened.compiled = compiled
            yield opened


def engines(*settings):
    names = [f"{x}-{'compiled' if y else 'eager'}{'-overlapped' * z}" for x, y, z in settings]
    return pytest.mark.parametrize("backend", settings, indirect=True, ids=names)


def run(engine, requests):
    finished = []
    for request in requests:
        engine.start(request)
    while len(finished) < len(requests):
        finished += engine.step()
    return sorted(finished, key=lambda x: x.ticket)


def count_steps(scheduler, patch):
    """How wide the widest step is, and how many chunks and begun, preempted replies are run."""
    schedule, seen = scheduler.schedule, Counter()

    def counted(*args, **options):
        step = schedule(*args, **options)
        running = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        seen["widest"] = max(seen["widest"], len(running))
        seen["chunked"] += sum(x.is_prefill_chunk for x in running)
        seen["preempted"] += sum(x.num_preemptions * x.num_output_tokens > 0 for x in running)
        return step

    patch.setattr(scheduler, "schedule", counted)
    return seen


class Crowd:
    def test_32_uneven_requests_are_read_as_trace_reads_them(self, backend, monkeypatch):
        backend.watch(EVERY_LAYER)
        backend.steer(STEERING)
        seen, late = count_steps(scheduler_of(backend), monkeypatch), []
        random = np.random.default_rng(0)
        lengths = random.choice([1, 3, 9, 18, 29, 30, 31, 32], 32)
        shared, *own = (random.integers(6, 320, n).tolist() for n in (32, *lengths))
        prompts = [shared * (n % 8 == 0) + ids for n, ids in enumerate(own)]
        caps = random.integers(1, 8, 32).tolist()
        requests = [Continuation(n, prompts[n], caps[n], 1.0, seed=n) for n in range(32)]
        with blocks_of(backend)[0].register_forward_hook(lambda *_: late.append(1)):
            run(backend.engine, [Continuation(0, [*shared, 7], 1, 0, 0)])
        finished = run(backend.engine, requests)

        assert bool(late) != backend.compiled  # a late hook fires only if nothing was compiled
        for prompt, cap, reply in zip(prompts, caps, finished, strict=True):
            ended = reply.ids[-1] in backend.checkpoint.stop_ids
            assert ended or len(reply.ids) == cap
            ids = reply.ids[:-1] if ended else reply.ids
            check_readings(backend, prompt, ids, reply.readings, STEERING)
        assert seen["widest"] == 32 and seen["chunked"] and seen["preempted"]
        assert sum(x.cached for x in finished) and not scheduler_of(backend).replies


@engines(("gemma3", False, False), ("gemma3", True, True), ("gemma4", True, False))
class TestOtherEngines(Crowd):
    pass


@engines(("gemma4", False, True))
class TestOneEngine(Crowd):
    """What does not depend on the family or the compiler is tested on one engine."""

    def test_a_reply_stops_at_its_crossing_token_and_the_engine_is_kept(self, backend):
        backend.steer([])
        engine, requests = backend.engine, [ask(text, cap=6, temperature=1) for text in "abcd"]
        pairs = zip(requests, replies(backend, requests), strict=True)
        requests, (whole, other) = zip(*[x for x in pairs if x[1].cut][:2], strict=True)
        check_readings(backend, whole.prompt_ids, whole.reply_ids, whole.readings)
        assert whole.cut and not whole.stopped and len(whole.reply_ids) == 6
        # A line that this reply first crosses midway, and the other never does.
        token, layer, name = next(
            (t, layer, name)
            for t in range(1, 5)
            for layer, name in np.ndindex(4, 2)
            if whole.readings[t, layer, name] - 0.1
            > np.r_[whole.readings[:t, layer, name], other.readings[:, layer, name]].max()
        )
        limit = Limit(
            DIRECTIONS.names[name], layer, float(whole.readings[token, layer, name]) - 0.1
        )
        backend.watch(replace(EVERY_LAYER, limits=(limit,)))
        stopped, calm = replies(backend, requests)
        assert (stopped.stopped.token, stopped.cut) == (token, False)
        assert stopped.reply_ids == whole.reply_ids[: token + 1]
        assert (calm.reply_ids, calm.stopped) == (other.reply_ids, None)
        # The engine itself has ended it, and not only the back end.
        (finished,) = run(engine, [Continuation(0, whole.prompt_ids, 6, 1, 0, [limit])])
        assert finished.ids == stopped.reply_ids and backend.engine is engine
        assert not scheduler_of(backend).requests

    def test_the_check_catches_a_graph_that_replays_wrongly(self, backend, monkeypatch):
        backend.steer([])
        check = expected_readings(backend.checkpoint, "float32", EVERY_LAYER)
        check = replace(check, dtype="bfloat16")  # for its wider tolerance
        block = blocks_of(backend)[2]
        with monkeypatch.context() as patch:  # The rows are those of the step that was captured.
            patch.setattr(block, "feelscope_starts", torch.ones_like(block.feelscope_starts))
            with pytest.raises(UserError, match="fail their check: at layer 2 they are"):
                backend.engine.run_check(check)
        # It writes elsewhere than we read.
        monkeypatch.setattr(block, "feelscope_kept", block.feelscope_kept.clone())
        with pytest.raises(UserError, match=r"fail their check: .*reading is not finite"):
            backend.engine.run_check(check)

    def test_memory_is_flat_over_10_000_requests(self, backend, monkeypatch):
        """Triton's interpreter would take a quarter of an hour, so the model's steps are made up.
        The rest is real: our projection and scheduler, and vLLM's cache and outputs."""
        backend.watch(EVERY_LAYER)
        make_up_steps(worker_of(backend).model_runner, blocks_of(backend), monkeypatch)
        engine, used, ends = backend.engine.engine, [], {"stopped": 0, "dropped": 0, "cut": 0}
        limits = [Limit("calm", 0, 0.0)]
        tracemalloc.start()
        for batch in range(100):
            tickets = set(range(100 * batch, 100 * batch + 100))
            for ticket in tickets:
                backend.engine.start(Continuation(ticket, [6 + ticket % 300], 4, 0, 0, limits))
            while tickets:
                for reply in backend.engine.step():
                    tickets.remove(reply.ticket)
                    ends["cut" if len(reply.ids) == 4 else "stopped"] += 1
                writing = (x for x in scheduler_of(backend).running if x.num_output_tokens == 2)
                if request := next(writing, None):
                    name = request.request_id.partition("-")[0]
                    engine.abort_request([name])
                    tickets.remove(int(name))
                    ends["dropped"] += 1
            if batch in (19, 99):
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert sum(ends.values()) == 10_000 and min(ends.values()) > 300
        assert used[1] - used[0] < 8000 * 8  # less than one pointer for each request
        assert not scheduler_of(backend).replies


def make_up_steps(runner, blocks, patch):
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

    random = torch.Generator(runner.device).manual_seed(0)

    def execute_model(step, *_):
        if not (names := list(step.num_scheduled_tokens)):
            return EMPTY_MODEL_RUNNER_OUTPUT
        for block in blocks:
            block.feelscope_kept.normal_(generator=random)
        batch = SimpleNamespace(num_reqs=len(names), req_ids=names)
        runner.execute_model_state = SimpleNamespace(input_batch=batch)
        return None

    def sample_tokens(_):
        names, runner.execute_model_state = runner.execute_model_state.input_batch.req_ids, None
        output = ModelRunnerOutput(names, [[7] for _ in names])
        return SimpleNamespace(get_output=lambda: output)

    patch.setattr(runner, "execute_model", execute_model)
    patch.setattr(runner, "sample_tokens", sample_tokens)


def test_a_llama_is_watched_at_some_layers_in_a_process_of_its_own(tmp_path, engine_args):
    """vLLM runs Llama through transformers' own modules."""
    folder = make_checkpoint(tmp_path, "llama", head_dim=32)
    with open_backend(folder, engine_args, Watch(DIRECTIONS, [1, 3])) as backend:
        for reply in replies(backend, [ask(text, cap=4) for text in QUESTIONS]):
            assert reply.reply_ids == greedy_reference(folder, reply.prompt_ids, 4)
            check_readings(backend, reply.prompt_ids, reply.reply_ids, reply.readings)


def test_what_would_misplace_the_rows_is_refused(tmp_path, engine_args, monkeypatch):
    monkeypatch.setattr(vllm_backend, "EngineProcess", lambda make, *_: make())
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    folder = make_checkpoint(tmp_path, "qwen3", head_dim=32)
    with pytest.raises(UserError, match="cannot be watched with speculative decoding"):
        open_backend(folder, engine_args | {"speculative_config": drafts})
