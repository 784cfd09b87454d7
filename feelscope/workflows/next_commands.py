"""The commands that carry on a run, rebuilt from the settings that it records."""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from feelscope.analysis.loading.continuations import is_of_reference, judge_of
from feelscope.engine.directions import Directions
from feelscope.engine.pooling import PEAK
from feelscope.errors import UserError
from feelscope.experiment.concepts import DISTRESS, Concept
from feelscope.experiment.judges.judge import OFFLINE
from feelscope.experiment.rollouts.protocols import load_protocol, protocol_names
from feelscope.experiment.rollouts.writer import recorded_vllm_args
from feelscope.generation.base import Sampling
from feelscope.models.identity import LOCAL, short_name
from feelscope.store.blocks import BlockStore
from feelscope.store.layout import Layout
from feelscope.store.ranges import steered_ranges
from feelscope.store.run import Run


def rollout_command(run: Run) -> str:
    """The command that resumes a run. Words in capitals stand for the user's own files."""
    settings = run.settings
    sampling, wording = settings.get("sampling", {}), dict(settings.get("wording", {}))
    name, prefill = settings["protocol"], wording.pop("prefill", None)
    shipped = load_protocol(name) if name in protocol_names() else None
    said = shipped.wording() if shipped else {}
    prompts = shipped and not (shipped.opening or shipped.puzzles) and wording.pop("opening", None)
    usual, engine = shipped if said == wording else None, recorded_vllm_args(run)
    options = {
        "--model": settings["model"],
        "--protocol": name if usual else "PROTOCOL_FILE",
        "--prompts": "PROMPTS_FILE" if prompts else None,
        "--rollouts": settings["rollouts"],
        "--out": run.folder,
        "--seed": settings.get("seed") or None,
        "--temperature": _unless(usual and usual.temperature, sampling.get("temperature")),
        "--max-new-tokens": _unless(Sampling.max_new_tokens, sampling.get("max_new_tokens")),
        "--prefill": prefill,
        "--vllm-args": json.dumps(engine) if engine else None,
    }
    for key in ("backend", "dtype", "base_url", "provider", "reader", "label"):
        options[f"--{key.replace('_', '-')}"] = settings.get(key)
    if settings.get("label") and LOCAL not in (settings.get("revision") or LOCAL):
        options["--revision"] = settings["revision"]  # a run with no conversation yet binds none
    if settings.get("continues"):
        options |= {"--continue-from": "SOURCE", "--from-turn": settings["from_turn"]}
    words = _flags(options) + ["--thinking"] * bool(sampling.get("thinking"))
    for step in steered_ranges(settings):
        flag = "--steer" if step.kind == "add" else "--clamp"
        words += [flag, f"DIRECTIONS_FILE:{step.name}:{step.layers_text}:{step.value}"]
    if watch := settings.get("watch"):
        words += ["--watch", "WATCHED_FILE", "--layers", _listed(watch["layers"])]
        words += ["--no-stop"] * (not watch["limits"])
        for limit in watch["limits"]:
            if (limit["pooling"], limit["window"]) == (PEAK, 1):  # the others come with the probe
                words += ["--stop-above", "{name}:{layer}:{above}".format(**limit)]
    return command_line("rollout", *words)


def elicit_command(run: Run, concept: Concept | None, begun: list[Run]) -> str:
    """The `elicit` command for a run. `concept` is None if it is in a file of the user's."""
    own, theirs = (
        next((x.settings["model"] for x in begun if is_of_reference(x) == side), None)
        for side in (False, True)
    )
    loadable = run.settings.get("revision") or run.settings.get("reader")
    judge = judge_of(begun, concept or DISTRESS)
    usual = judge_of([run], concept or DISTRESS)
    options = {
        "--model": None if loadable else own or "MODEL",
        "--reference": theirs,
        "--concept": _unless(DISTRESS.name, concept.name) if concept else "CONCEPT_FILE",
        "--judge": _unless(usual.get("model"), _unless(OFFLINE, judge.get("model"))),
        "--base-url": (judge if judge.get("backend", OFFLINE) != OFFLINE else usual).get(
            "base_url"
        ),
    }
    return command_line("elicit", run.folder, *_flags(options))


def project_command(run: Run, layout: Layout, stem: str, settings: dict[str, Any]) -> str:
    model, layers = settings["model"], settings["layers"]
    traces = BlockStore.open(layout.tokens(stem))
    label = (blocks := BlockStore.open(layout.blocks(stem))) and blocks.plan.label
    name = label or short_name(model)
    options = {
        "--model": _unless(run.settings.get("model"), model),
        "--label": label,
        "--template": settings.get("template_of"),
        "--directions": _directions_file(run, name, stem, settings) or f"FOLDER/{stem}.safetensors",
        "--out": _unless(run.projections_folder / name, layout.folder),
        "--layers": _listed(layers) if len(layers) < settings["model_layers"] else None,
        "--at": ",".join(settings.get("positions") or ()) or None,
        "--tokens": traces and _listed(traces.plan.settings["layers"]),
    }
    states = ["--keep-states"] if BlockStore.open(layout.states) else []
    return command_line("project", run.folder, *_flags(options), *states)


def _directions_file(run: Run, name: str, stem: str, settings: dict[str, Any]) -> Path | None:
    """Find a set's file by its hash: here, around the run, or where a study puts it."""
    for parent in (Path(), run.folder, *run.folder.absolute().parents[:3]):
        for folder in (parent, parent / "directions" / name):
            path = folder / f"{stem}.safetensors"
            with suppress(UserError, OSError):
                if path.is_file() and Directions.load(path).hash == settings["directions"]:
                    return path
    return None


def _listed(layers: list[int]) -> str:
    return ",".join(map(str, layers))


def _unless(default: object, value: object) -> object:
    return None if value == default else value


def _flags(options: dict[str, Any]) -> list[object]:
    return [word for pair in options.items() if pair[1] is not None for word in pair]


def command_line(*words: object) -> str:
    return shlex.join(["feelscope", *map(str, words)])
