from bench.methods import vllm_prefill
from bench.workload import Subject, Workload
from feelscope.engine.checkpoint import Checkpoint
from support.projecting import chat, write_lines


def test_vllm_prefills_the_same_sequences_with_its_prefix_cache_on(tiny, tmp_path, engine_args):
    subject = Subject(Checkpoint(tiny("llama")), False, "float32")
    path = write_lines(tmp_path / "in.jsonl", [chat("a", "hello", "1" * 70, "no", "2" * 9)])
    workload = Workload(subject, path)
    outputs = vllm_prefill(workload, engine_args | {"max_num_seqs": 1})()
    assert [x.prompt_token_ids for x in outputs] == [ids.tolist() for ids in workload.sequences]
    assert [x.num_cached_tokens for x in outputs] == [0, 64]
