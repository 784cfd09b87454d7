import json

from click.testing import CliRunner

from bench import generation


def test_both_sides_write_every_reply_to_its_cap(tmp_path):
    given = "--shape tiny-gemma-4 --rows 6 --prompt 12 --reply 4 --rounds 1 --dtype float32"
    result = CliRunner().invoke(generation.main, [*given.split(), "--out", tmp_path])
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "generation.json").read_text())["rows"]
    caps = [x.sampling.max_new_tokens for x in generation.draw_requests([" a"], 6, 12, 4, 0.5)]
    assert len(set(caps)) > 1
    assert [row["tokens"] for row in rows] == [24, 24, sum(caps), sum(caps)]
