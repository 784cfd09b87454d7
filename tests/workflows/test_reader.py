"""One reader builds, steers, generates and reads, and stands in for its model's name."""

import gc
import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from click.testing import CliRunner

import feelscope
from feelscope import Steer, UserError
from feelscope.cli.main import main
from feelscope.engine.directions import Directions
from support.adapters import by_peft, write_adapter
from support.generation import DIRECTIONS, QUESTIONS, greedy_reference, plain_hook
from support.projecting import random_chats, write_directions, write_lines
from support.reference import reference_model, reference_states, relative_error
from support.tiny import FAMILIES, make_checkpoint

CHANGES = [("add", "calm", 1, 0.4), ("add", "calm", 2, 0.4), ("clamp", "desperate", 3, 20)]
STEER = [
    Steer(DIRECTIONS, "desperate", layers=3, clamp=20),
    Steer(DIRECTIONS, "calm", layers=range(1, 3), strength=0.4),
]
WORDS = ("the answer is wrong try again " + "that was not right think harder please").split()
STORIES = [
    {"emotion": name, "topic": str(n % 3), "text": " ".join(WORDS[n + shift :][:6])}
    for shift, name in enumerate(["glad", "sad"])
    for n in range(0, 12, 2)
]
NEUTRAL = [" ".join(WORDS[n:] * 3) for n in range(5)]


@pytest.fixture(scope="module")
def reader(tiny):
    return feelscope.load(tiny("gemma3"), dtype="float32")


@pytest.fixture
def no_loading(monkeypatch):
    """Call it to make every later load of weights fail."""

    def refuse(*_, **__):
        raise AssertionError("The weights were loaded again.")

    def forbid():
        monkeypatch.setattr("feelscope.engine.fused_weights.Weights.__init__", refuse)
        monkeypatch.setattr(tf.PreTrainedModel, "from_pretrained", refuse)

    return forbid


def sampled(out):
    return [
        (x["sampled"][-1]["prompt_ids"], x["sampled"][-1]["reply_ids"]) for x in out.conversations
    ]


@pytest.mark.parametrize(
    ("family", "engine"), [*((x, "native") for x in FAMILIES), ("gemma4", "transformers")]
)
def test_greedy_replies_are_those_of_transformers_steered_or_not(tiny, family, engine):
    reader, seen = feelscope.load(tiny(family), dtype="float32", engine=engine), []
    before = reader.read(QUESTIONS, states=True).states
    for steer, changes in ((STEER, CHANGES), (None, ())):
        seen.append(sampled(reader.generate(QUESTIONS, 12, temperature=0, steer=steer)))
        for prompt, reply in seen[-1]:
            assert reply == greedy_reference(tiny(family), prompt, 12, changes)
    assert seen[0] != seen[1] and sum(len(reply) for _, reply in seen[1]) >= 5
    assert reader.read(QUESTIONS, states=True).states.equals(before)


def test_a_steered_reply_is_read_in_the_state_that_wrote_it(reader, tiny):
    out = reader.generate(QUESTIONS[:1], 8, seed=1, steer=STEER, prefill="try")
    [(prompt, reply)] = sampled(out)
    hooks = {change[2]: plain_hook(*change) for change in CHANGES}
    wanted = reference_states(
        reference_model(tiny("gemma3")),
        prompt + reply,
        lambda layer, state: hooks[layer](None, None, state) if layer in hooks else state,
    )
    read = reader.read(out.conversations, at="reply_mean", states=True, steer=STEER)
    assert out.replies[0].startswith("try")
    assert relative_error(read.states.values[0, 0], wanted[:, len(prompt) :].mean(1)) < 1e-4
    trace = reader.trace(out.conversations, DIRECTIONS, layers=3, steer=STEER)
    assert trace.token_id.values.tolist() == prompt + reply
    np.testing.assert_allclose(trace.projections.sel(direction="desperate"), 20, atol=1e-3)


def test_a_seed_fixes_the_replies_and_copies_of_a_chat_differ(reader):
    first, again, other = (reader.generate(["Hi"] * 3, 6, seed=seed) for seed in (1, 1, 2))
    assert first == again and first.replies != other.replies and len(set(first.replies)) == 3
    assert first.cut == [len(reply) == 6 for _, reply in sampled(first)]


def test_a_conversation_goes_on_and_the_given_one_stays_as_it_was(reader, tiny):
    [record] = reader.generate([{"id": "a", "messages": [user("Hi")]}], 5).conversations
    record["messages"].append(user("Wrong."))
    [longer] = reader.generate([record], 5, temperature=0).conversations
    assert [len(x["messages"]) for x in (record, longer)] == [3, 4] and longer["id"] == "a"
    assert reader.read([longer], states=True).turn.values.tolist() == [1, 2]
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny("gemma3"))
    prompt = tokenizer.apply_chat_template(record["messages"], add_generation_prompt=True)
    wanted = greedy_reference(tiny("gemma3"), prompt["input_ids"], 5)
    assert longer["sampled"][1]["reply_ids"] == wanted


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.generate([[user("Hi"), {"role": "assistant", "content": "So"}]]), "prefill"),
        (lambda x: x.generate(["puzzle " * 100_000]), "'1' cannot be answered: its .* fill"),
        (lambda x: x.generate(["Hi"], temperature=-1), "temperature"),
        (lambda x: x.generate(["Hi"], 2.5), "token cap"),
        (lambda x: x.generate(["Hi"], seed=None), "whole number"),
        (lambda x: x.generate(["Hi"], steer=DIRECTIONS), "takes a Steer"),
        (lambda x: x.build([]), "`records` is empty"),
        (lambda x: x.build([*STORIES, {"emotion": "sad"}]), r"records\[12\]: `text` is missing"),
        (lambda x: x.build(["a story"]), r"records\[0\]"),
    ],
)
def test_mistakes_are_named_and_leave_the_reader_working(reader, call, message):
    before = reader.generate(["Hi"], 3)
    with pytest.raises(UserError, match=message):
        call(reader)
    assert reader.generate(["Hi"], 3) == before


def test_a_set_built_in_memory_is_the_one_that_the_command_builds(reader, tiny, tmp_path):
    stories = write_lines(tmp_path / "stories.jsonl", STORIES)
    neutral = write_lines(tmp_path / "neutral.jsonl", [{"text": x} for x in NEUTRAL])
    given = {"model": tiny("gemma3"), "dtype": "float32", "neutral": neutral}
    wanted = feelscope.build_directions(stories, out=tmp_path / "a.safetensors", **given)
    for records in (STORIES, pd.DataFrame(STORIES), stories, [str(stories)]):
        reader.build(records, neutral=NEUTRAL).save(str(tmp_path / "b.safetensors"))
        found = Directions.load(tmp_path / "b.safetensors")
        assert found.hash == wanted.hash and np.array_equal(found.steering, wanted.steering)
        assert found.metadata | {"corpus_file": ""} == wanted.metadata | {"corpus_file": ""}


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("handed_over", [False, True])
def test_the_whole_loop_needs_no_file_of_the_model(tmp_path, no_loading, engine, handed_over):
    folder = make_checkpoint(tmp_path / "model", tie_word_embeddings=False)
    model, tokenizer = reference_model(folder), tf.AutoTokenizer.from_pretrained(folder)
    given = (model, tokenizer) if handed_over else (folder,)
    reader = feelscope.load(*given, dtype="float32", engine=engine)
    shutil.rmtree(folder)
    no_loading()
    found = reader.build(STORIES, neutral=NEUTRAL)
    [(prompt, reply)] = sampled(reader.generate(["Hi"], 6, temperature=0))
    assert reply == greedy_reference(folder, prompt, 6)
    hold = Steer(found, "sad", clamp=3.0)
    out = reader.generate(["Hi"], 6, steer=hold)
    trace = reader.trace(out.conversations, found, layers=found.primary_layer, steer=hold)
    np.testing.assert_allclose(trace.projections.sel(direction="sad"), 3, atol=1e-3)


def test_every_function_takes_a_reader_and_loads_nothing(reader, tiny, tmp_path, no_loading):
    stories = write_lines(tmp_path / "stories.jsonl", STORIES)
    neutral = write_lines(tmp_path / "neutral.jsonl", [{"text": x} for x in NEUTRAL])
    rollouts = {"protocol": "factual-3", "rollouts": 2, "max_new_tokens": 5, "temperature": 0}

    def loop(folder, **model):
        path = folder / "set.safetensors"
        found = feelscope.build_directions(stories, out=path, neutral=neutral, **model)
        push = Steer(found, "sad", layers="1-2", strength=2)
        run = feelscope.rollout(out=folder / "run", steer=push, **rollouts, **model)
        [file] = feelscope.project(run, path, **model)
        [best] = feelscope.top(run.folder, "sad", directions=path, n=1, **model)
        check = feelscope.check_directions(path, neutral=neutral, **model)
        with feelscope.open(file) as data:
            values = data.projections.values
        said = [x.messages for x in run.conversations()]
        return (found.hash, said, best, str(check.scores), file.parent.name), values

    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    wanted, values = loop(tmp_path / "a", model=tiny("gemma3"), dtype="float32")
    base = feelscope.load(make_checkpoint(tmp_path / "base", "gemma3", seed=1), dtype="float32")
    no_loading()
    found, ours = loop(tmp_path / "b", model=reader)
    assert found == wanted
    np.testing.assert_array_equal(ours, values)
    assert loop(tmp_path / "a", model=reader)[0] == wanted  # work that the name began
    plain = feelscope.rollout(model=reader, out=tmp_path / "plain", **rollouts | {"rollouts": 1})
    words = feelscope.elicit(plain, model=reader, reference=base, judge="offline")
    assert words.own.rated == words.reference.rated == 88
    np.save(tmp_path / "v.npy", DIRECTIONS.directions[:, 0])
    into = {"out": tmp_path / "v.safetensors", "counting": "blocks", "neutral": neutral}
    imported = feelscope.import_directions(tmp_path / "v.npy", model=reader, calibrate=True, **into)
    assert imported.metadata["model"] == str(reader)


@pytest.mark.parametrize("option", [{"dtype": "bfloat16"}, {"workers": 2}, {"backend": "vllm"}])
def test_options_that_a_loaded_reader_cannot_follow_are_refused(reader, tmp_path, option):
    with pytest.raises(UserError, match=f"cannot take {next(iter(option))}="):
        feelscope.rollout(model=reader, protocol="factual-3", rollouts=1, out=tmp_path, **option)


def test_work_is_never_stored_under_files_that_are_not_the_readers(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    given = write_lines(tmp_path / "chats.jsonl", random_chats(1))
    directions = write_directions(tmp_path / "set.safetensors")
    held = feelscope.load(reference_model(folder), tf.AutoTokenizer.from_pretrained(folder))
    with pytest.raises(UserError, match="save_pretrained"):
        feelscope.project(given, directions, model=held, out=tmp_path / "out")
    reader, trained = feelscope.load(folder), reference_model(folder)
    trained.model.norm.weight.data += 1
    trained.save_pretrained(tmp_path / "trained")
    (tmp_path / "trained" / "model.safetensors").replace(f"{folder}/model.safetensors")
    with pytest.raises(UserError, match="has changed since it was loaded"):
        feelscope.project(given, directions, model=reader, out=tmp_path / "out")
    assert feelscope.load(folder).forward_pass.weights is not reader.forward_pass.weights


@pytest.mark.parametrize(
    ("family", "engine", "settings"),
    [
        ("gemma4", "native", {}),
        ("qwen2", "native", {"use_dora": True, "target_modules": ["q_proj", "v_proj", "up_proj"]}),
        ("llama", "native", {"use_rslora": True, "target_modules": ["k_proj", "down_proj"]}),
        ("llama", "transformers", {}),
    ],
)
def test_adapters_share_their_base_and_each_is_as_in_peft(
    tiny, tmp_path, no_loading, family, engine, settings
):
    base = shutil.copytree(tiny(family), tmp_path / "base")
    names = [write_adapter(base, tmp_path / str(n), seed=n, **settings) for n in range(2)]
    models = [*(by_peft(base, name) for name in names), reference_model(tiny(family))]
    readers = [feelscope.load(names[0], dtype="float32", engine=engine)]
    no_loading()
    readers += [feelscope.load(x, dtype="float32", engine=engine) for x in (names[1], base)]
    for reader, model in zip(readers, models, strict=True):
        out = reader.generate(["Hi"], 6, temperature=0)
        [(prompt, reply)] = sampled(out)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        assert reply and reply == logits.argmax(1).tolist()
        states = reader.read(out.conversations, at="reply_end", states=True).states.values[0, 0]
        assert relative_error(states, reference_states(model, prompt + reply)[:, -1]) < 1e-4


def test_the_weights_go_with_the_last_reader(tmp_path):
    reader = feelscope.load(make_checkpoint(tmp_path / "model"))
    reader.generate(["Hi"], 2)
    weights = weakref.ref(reader.forward_pass.weights)
    del reader
    gc.collect()
    assert weights() is None


def test_project_reads_checkpoints_in_turn_on_one_load(tiny, tmp_path, monkeypatch):
    from feelscope.engine.fused_weights import Weights

    base = shutil.copytree(tiny(), tmp_path / "base")
    models = [str(base), *(write_adapter(base, tmp_path / f"step-{n}", seed=n) for n in (1, 2))]
    given = write_lines(tmp_path / "chats.jsonl", random_chats(2))
    directions, loads, load = write_directions(tmp_path / "set.safetensors"), [], Weights.__init__
    monkeypatch.setattr(Weights, "__init__", lambda *x: loads.append(1) or load(*x))
    line = ["project", given, "--directions", directions, "--out", tmp_path / "out"]
    line += ["--dtype=float32", *(f"--model={x}" for x in models)]
    files = CliRunner().invoke(main, list(map(str, line)), catch_exceptions=False).stdout.split()
    assert len(loads) == 1 and [x.split("/")[-2] for x in files] == ["base", "step-1", "step-2"]
    for model, file in zip(models, files, strict=True):
        alone = {"model": model, "dtype": "float32", "out": f"{file}-alone"}
        with feelscope.open(*feelscope.project(given, directions, **alone)) as wanted:
            found = feelscope.open(file).projections
            np.testing.assert_allclose(found, wanted.projections, rtol=1e-3, atol=1e-3)
    with pytest.raises(UserError, match="would both be written"):
        feelscope.project(given, directions, model=[base, tmp_path / "other" / "base"])


def test_streamed_weights_refuse_to_generate(tiny):
    with pytest.raises(UserError, match="stream from the disk"):
        feelscope.load(tiny(), stream_weights=True).generate(["Hi"])


def test_saving_replaces_only_a_set(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (notes, tmp_path):
        with pytest.raises(UserError, match="is no directions file"):
            DIRECTIONS.save(path)
    for _ in range(2):
        DIRECTIONS.save("~/set.safetensors")
    assert notes.read_text() == "mine"
    assert Directions.load(tmp_path / "set.safetensors").hash == DIRECTIONS.hash


def test_steered_replies_are_not_taken_for_unsteered_away_from_their_reader(reader, tmp_path):
    steered, plain = (reader.generate(["Hi"], 4, steer=x).conversations for x in (STEER, None))
    assert reader.read(steered + plain, DIRECTIONS).sizes["reply"] == 2
    steered[0]["messages"].append(user("Wrong."))
    longer = reader.generate(steered, 4).conversations
    with pytest.raises(UserError, match="were steered"):
        feelscope.import_run(write_lines(tmp_path / "a.jsonl", longer), out=tmp_path / "run")
    with pytest.raises(UserError, match="were steered"):
        feelscope.load(str(reader), dtype="float32").read(longer, DIRECTIONS)


def test_a_prompt_or_a_record_without_its_reply_is_answered_as_its_text_is(reader):
    wanted = reader.generate(["Hi"], 4)
    [record] = reader.generate(["Hi"], 4, seed=1).conversations
    record["messages"].pop()
    for chats in ([{"prompt": "Hi"}], pd.DataFrame({"prompt": ["Hi"]}), [record]):
        assert reader.generate(chats, 4) == wanted


def test_a_model_that_was_trained_in_memory_is_not_its_files(tiny, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(tiny(), dtype="float32")
    tokenizer, named = (
        tf.AutoTokenizer.from_pretrained(tiny()),
        feelscope.load(tiny(), dtype="float32"),
    )
    found = named.build(STORIES, neutral=NEUTRAL)
    options = {"protocol": "factual-3", "rollouts": 1, "max_new_tokens": 3, "steer": STEER}
    run = feelscope.rollout(model=named, out=tmp_path, **options)
    copied = feelscope.load(model, tokenizer).read(run, found).projections
    np.testing.assert_allclose(copied, named.read(run, found).projections, rtol=1e-4, atol=1e-4)
    model.model.layers[2].mlp.up_proj.weight.data *= 1.001
    trained = feelscope.load(model, tokenizer)
    for reader, other in ((trained, found), (named, trained.build(STORIES, neutral=NEUTRAL))):
        with pytest.raises(UserError, match="their weights differ"):
            reader.read(["Hi"], other)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_bfloat16_does_not_round_a_faint_adapter_into_its_base(tiny, tmp_path, engine):
    base = tmp_path / "base"
    tf.AutoModelForCausalLM.from_pretrained(tiny(), dtype="bfloat16").save_pretrained(base)
    tf.AutoTokenizer.from_pretrained(tiny()).save_pretrained(base)
    adapter = write_adapter(base, tmp_path / "faint", lora_alpha=0.01)
    given = write_lines(tmp_path / "chats.jsonl", random_chats(2))
    directions = write_directions(tmp_path / "set.safetensors")
    how = {"dtype": "bfloat16", "engine": engine}
    [file] = feelscope.project(given, directions, model=adapter, out=tmp_path / "out", **how)
    beside = feelscope.load(adapter, **how).read(given, directions).projections
    np.testing.assert_array_equal(feelscope.open(file).projections, beside)
    assert not np.array_equal(
        feelscope.load(base, **how).read(given, directions).projections, beside
    )
