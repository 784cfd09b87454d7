"""Reading a study file, and refusing whatever would fail hours into it."""

import math
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from feelscope.engine.store.shelf import POSITIONS
from feelscope.errors import UserError
from feelscope.experiment.branches import read_arms
from feelscope.experiment.judges.judge import choose_judge
from feelscope.experiment.protocols import load_protocol
from feelscope.experiment.studies.study import Study
from feelscope.files import read_toml
from feelscope.resources import DATA

SHIPPED = DATA / "studies"
KINDS = {
    str: "text",
    Path: "a path",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}


def load_study(source: str | Path) -> Study:
    """A shipped study by its name, or a file. Paths in it count from the file's folder."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.toml")}
    path = shipped.get(str(source), Path(source))
    if not path.is_file():
        raise UserError(
            f"The study {source} is neither a file nor one of: {', '.join(sorted(shipped))}."
        )
    table = read_toml(path)
    try:
        study = _convert(table, Study, "", path.parent)
        _check(study)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return study


def _convert(value: Any, kind: Any, key: str, folder: Path) -> Any:
    if isinstance(kind, UnionType):  # `X | None`, and TOML has no null
        kind = get_args(kind)[0]
    if get_origin(kind) is list:
        items = value if isinstance(value, list) else [value]
        return [_convert(item, get_args(kind)[0], key, folder) for item in items]
    if is_dataclass(kind):
        return _table(value, kind, key, folder)
    accepted = {Path: (str,), float: (int, float)}.get(kind, (kind,))
    if type(value) not in accepted or value == "" or "\0" in str(value):
        raise UserError(f"`{key}` must be {KINDS[kind]}, not {value!r}.")
    if kind is str:
        # A model, protocol or rubric is a name, unless it is written as a path.
        is_path = value.startswith(("./", "../", "~/")) or value.endswith(".toml")
        return str(_located(value, folder)) if is_path else value
    return _located(value, folder) if kind is Path else kind(value)


def _located(text: str, folder: Path) -> Path:
    path = (folder / (Path(text).expanduser() if text.startswith("~/") else text)).resolve()
    if not path.exists():
        raise UserError(f"there is nothing at {path}.")
    return path


def _table(value: Any, kind: Any, key: str, folder: Path) -> Any:
    known, prefix = {field.name: field for field in fields(kind)}, f"{key}." if key else ""
    if isinstance(value, str) and "name" in known:
        value = {"name": value}
    if not isinstance(value, dict):
        raise UserError(f"`{key}` must be a table.")
    if unknown := sorted(value.keys() - known):
        raise UserError(f"unknown key `{prefix}{unknown[0]}`. The keys are: {', '.join(known)}.")
    for name, field in known.items():
        if name not in value and field.default is field.default_factory is MISSING:
            raise UserError(f"`{prefix}{name}` is missing.")
    return kind(**{k: _convert(v, known[k].type, prefix + k, folder) for k, v in value.items()})


def _check(study: Study) -> None:
    if not study.models or not (study.protocols or study.sweep):
        raise UserError("a study needs `models`, and `protocols` or a [sweep].")
    if min(study.rollouts, study.max_new_tokens, study.stories.per_topic) < 1:
        raise UserError("`rollouts`, `max_new_tokens` and `per_topic` must be 1 or more.")
    if study.primary.position not in POSITIONS:
        raise UserError(f"`primary.position` must be one of: {', '.join(POSITIONS)}.")
    needs_stories = any(model.directions is None for model in study.models)
    if needs_stories and bool(study.stories.file) == bool(study.stories.writer):
        raise UserError("[stories] needs either `file` or `writer`, to build directions from.")
    for judge in study.judges:
        if (
            choose_judge(judge.name, judge.rubric, judge.backend, judge.base_url).backend
            != "anthropic"
            and judge.batch
        ):
            raise UserError(f"`batch` works only with Claude, not with {judge.name}.")
    _check_protocols(study)
    if sweep := study.sweep:
        if not all(map(math.isfinite, sweep.strengths)) or not any(sweep.strengths):
            raise UserError("`sweep.strengths` needs finite numbers, one of them other than 0.")
        if sweep.shuffled < 0 or (sweep.rollouts is not None and sweep.rollouts < 1):
            raise UserError("`sweep.shuffled` must be 0 or more, and `sweep.rollouts` 1 or more.")


def _check_protocols(study: Study) -> None:
    protocols = {source: load_protocol(source) for source in study.protocols}
    controls = {"what-if"} if study.what_if else set()
    controls |= {name for x in protocols.values() for name in (x.name, x.condition)}
    if study.primary.control not in {None, *controls}:
        raise UserError(f"`primary.control` must be one of: {', '.join(sorted(controls))}.")
    if what_if := study.what_if:
        if what_if.arms:
            read_arms(what_if.arms)
        for source in what_if.protocols:
            if source not in protocols:
                raise UserError(f"`what_if.protocols` names {source}, which `protocols` does not.")
            if not all(1 <= turn <= protocols[source].turns for turn in what_if.after or ()):
                raise UserError(f"`what_if.after` must be from 1 to {protocols[source].turns}.")
