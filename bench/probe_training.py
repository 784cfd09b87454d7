"""Time and peak memory of `probe train` from kept states, which are planted and go to TMPDIR."""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

import feelscope
from bench.measure import peak_resident_gb
from bench.record import out_option, save, show
from feelscope.reading.model_choice import ReadingModel
from feelscope.reading.source import Source
from feelscope.store.blocks import BlockPlan, BlockStore, Result, RowLabels, state_name
from feelscope.store.layout import Layout
from feelscope.store.run import Run

POSITIONS = ["written_mean", "written_end"]
WORDS, VOCABULARY, GROUP = 200, 20_000, 10  # words a reply, distinct words, and replies a task
FACTORS = 256


def write_run(folder: Path, replies: int) -> Path:
    """Every other reply is positive. Its words follow Zipf's law, and tell nothing."""
    random, common = np.random.default_rng(0), 1 / np.arange(1, VOCABULARY + 1)
    drawn = random.choice(VOCABULARY, (replies, WORDS), p=common / common.sum())
    with (path := folder / "chats.jsonl").open("w") as lines:
        for n, words in enumerate(drawn):
            said = {"user": f"Task {n // GROUP}", "assistant": " ".join(f"w{x}" for x in words)}
            messages = [{"role": role, "content": text} for role, text in said.items()]
            labels = {"id": str(n), "task": str(n // GROUP), "outcomes": {"planted": n % 2}}
            lines.write(json.dumps(labels | {"messages": messages}) + "\n")
    feelscope.import_run(path, folder / "run")
    return folder / "run"


def keep_states(run: Path, layers: int, hidden: int) -> None:
    """Store states as `project --keep-states` does. The label is clearest two thirds deep.

    Their spectrum falls as a power, like a model's. White noise would let the solver stop early.
    """
    random, source = np.random.default_rng(0), Source(run)
    reader = ReadingModel("bench/planted", "0", "0", "float32", layers, hidden, "bench/planted")
    settings = {"steering": [], "layers": list(range(layers)), "positions": POSITIONS}
    plan = BlockPlan(reader.settings | settings, source.digests, sum(x.rows for x in source.sizes))
    store = BlockStore(Layout(Run(run).projections_folder / "planted").states, plan)
    store.folder.mkdir(parents=True)
    store.save_plan()
    factors = random.standard_normal((FACTORS, hidden)) / np.arange(1, FACTORS + 1)[:, None] ** 0.5
    planted = random.standard_normal(hidden, np.float32) * 3 / hidden**0.5
    strengths = np.interp(range(layers), [0, 2 * layers // 3, layers], [0, 1, 0.3]).tolist()
    for number, block in source.blocks(range(len(source.digests))):
        rows = [RowLabels(x.id, 1, "", 4, WORDS, "ok", 0) for x in block.conversations]
        labels = np.array([int(x.conversation) % 2 for x in rows], "f4").repeat(len(POSITIONS))
        noise = (random.standard_normal((len(labels), FACTORS)) @ factors).astype("f4")
        noise += random.standard_normal(noise.shape, np.float32)
        effect = np.outer(labels, planted)
        arrays = {state_name(n): noise + x * effect for n, x in enumerate(strengths)}
        store.write(plan.blocks[number], Result(rows, arrays | {"slots": np.arange(len(labels))}))


def train(run: Path) -> dict[str, Any]:
    start, used = time.perf_counter(), time.process_time()
    probe = feelscope.train_probe(run, "planted", out=run.parent / "probe.safetensors")
    return {
        "seconds": time.perf_counter() - start,
        "CPU seconds": time.process_time() - used,
        "peak GB": peak_resident_gb(),
        "layer": probe.primary_layer,
        "AUROC": float(probe.scores.auroc[probe.scores.chosen].item()),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--replies", type=click.IntRange(min=3 * GROUP), default=10_000)
@click.option("--layers", type=click.IntRange(min=2), default=62)
@click.option("--hidden", type=click.IntRange(min=1), default=5376)
@out_option
def main(replies: int, layers: int, hidden: int, out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        keep_states(run := write_run(Path(scratch), replies), layers, hidden)
        stored = sum(x.stat().st_size for x in run.rglob("*.safetensors")) / 1e9
        # In a process of its own, so that the peak memory is its own too.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(train, run).result()
    rows = [{"replies": replies, "layers": layers, "hidden": hidden, "GB kept": stored} | found]
    show("probe train, at the mean and at the last token", rows)
    click.echo(save("probe-training", rows, out))


if __name__ == "__main__":
    main()
