"""Writes docs/reference from the code.

python -m scripts.reference
"""

import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click

import feelscope
from feelscope.cli.main import main
from feelscope.experiment import concepts
from feelscope.experiment import validation as tables
from feelscope.experiment.judges.judge import JudgeOptions
from feelscope.experiment.studies import parsing, study
from feelscope.files import read_toml
from feelscope.resources import DATA
from feelscope.workflows.reader import Reader

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "`make reference` writes this page from the code."
KINDS = {str: "text", Path: "a path", int: "a whole number", float: "a number"}
KINDS |= {bool: "true or false", dict: "a table"}
STUDY_TABLES = {
    "A judge's table": JudgeOptions,
    "`[stories]`": study.Stories,
    "`[primary]`": study.Primary,
    "`[what_if]`": study.WhatIf,
    "`[sweep]`": study.Sweep,
}


def pages() -> dict[str, str]:
    parts = {
        "commands.md": ["# Commands", NOTICE, *_commands(main, "feelscope")],
        "python.md": ["# Functions", NOTICE, *_functions()],
        "files.md": ["# Study keys and protocols", NOTICE, *_study_keys(), *_protocols()],
    }
    return {name: "\n\n".join(blocks) + "\n" for name, blocks in parts.items()}


def _commands(command: click.Command, path: str) -> Iterator[str]:
    context = click.Context(command, info_name=path, terminal_width=100, **main.context_settings)
    yield from (f"## {path}", f"```text\n{command.get_help(context)}\n```")
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(inner, f"{path} {name}")


def _functions() -> Iterator[str]:
    for name in feelscope.__all__:
        yield from _function(f"feelscope.{name}", getattr(feelscope, name))
        if name == "load":
            for method in ("build", "probe", "generate", "read", "trace"):
                yield from _function(f"reader.{method}", getattr(Reader, method))


def _function(name: str, function: Callable[..., Any]) -> Iterator[str]:
    yield f"## {name}"
    if function is feelscope.UserError:
        yield inspect.getdoc(function) or ""
        return
    signature = inspect.signature(function)
    given = [x for x in signature.parameters.values() if x.name != "self"]
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in given])
    call = textwrap.fill(f"{name}{bare}", 100, subsequent_indent="    ", break_on_hyphens=False)
    yield f"```text\n{call}\n```"
    yield inspect.getdoc(function) or ""
    if members := _members(signature.return_annotation):
        yield f"The result has {', '.join(f'`.{x}`' for x in members)}."


def _members(kind: Any) -> list[str]:
    if not (
        getattr(kind, "__module__", "").startswith("feelscope") and inspect.get_annotations(kind)
    ):
        return []
    properties = [name for name, x in vars(kind).items() if isinstance(x, property)]
    return [x for x in (*inspect.get_annotations(kind), *properties) if not x.startswith("_")]


def _study_keys() -> Iterator[str]:
    yield "## A model's table"
    yield "[Studies](../guides/studies.md) explains these. Most are options of the same name."
    shared = {key: "yes" if key in parsing.SHARED_KEYS else "no" for key in parsing.KEYS}
    yield _keys(parsing.KEYS, "May stand at the top", shared)
    for title, table in STUDY_TABLES.items():
        defaults = {x.name: _default(x.default) for x in fields(table)}
        defaults |= {x.name: "" for x in fields(table) if x.default_factory is list}
        yield from (f"## {title}", _keys(tables.kinds_of(table), "Default", defaults))
    defaults = {x.name: _default(x.default) for x in fields(concepts.Concept)}
    defaults |= {"title": "made from `name`", "direction": "`name`", "arms": "the shipped arms"}
    defaults["openings"] = "those of distress"
    yield from ("## `[concept]`", _keys(concepts.KEYS, "Default", defaults))


def _keys(kinds: Mapping[str, Any], heading: str, notes: Mapping[str, str]) -> str:
    off = dict.fromkeys(["tokens", "reference"], ", or false")
    rows = [
        f"| `{key}` | {_kind(x)}{off.get(key, '')} | {notes[key]} |" for key, x in kinds.items()
    ]
    return "\n".join([f"| Key | Value | {heading} |", "|---|---|---|", *rows])


def _kind(kind: Any) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType, Annotated):
        return _kind(inner[0])
    if origin is Literal:
        return " or ".join(f"`{x}`" for x in inner)
    if origin is list:
        return f"{_kind(inner[0])}, or a list"
    return KINDS.get(origin or kind, "as on the command line")


def _default(value: object) -> str:
    if value is MISSING or value is None:
        return "required" if value is MISSING else ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _protocols() -> Iterator[str]:
    rows = ["| Name | Description | A control of |", "|---|---|---|"]
    for path in sorted((DATA / "protocols").glob("*.toml")):
        found = read_toml(path)
        rows.append(f"| `{path.stem}` | {found['description']} | {found.get('control_for', '')} |")
    yield from ("## Shipped protocols", "\n".join(rows))


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, "utf-8")
