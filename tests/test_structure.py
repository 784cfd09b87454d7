"""Rules about the package as a whole."""

import ast
import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import click
import pytest

import feelscope
from feelscope.cli.main import main

PACKAGE = Path(feelscope.__file__).parent
ROOMS = ["kernels", "models", "engine", "transcripts", "store", "reading", "generation"]
ROOMS += ["directions", "experiment", "analysis", "reporting", "workflows", "cli"]


def rooms_imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "feelscope":
                    # The package itself hands out workflows.
                    public = len(parts) == 1 or parts[1] in feelscope.__all__
                    yield "workflows" if public else parts[1]


@pytest.mark.parametrize("room", ["", *ROOMS])
def test_imports_go_one_way(room):
    paths = (PACKAGE / room).rglob("*.py") if room else PACKAGE.glob("[!_]*.py")
    above = set(ROOMS[ROOMS.index(room) + 1 :] if room else ROOMS)
    found = {path.name: set(rooms_imported(path)) for path in paths}
    assert found
    assert {name: rooms & above for name, rooms in found.items() if rooms & above} == {}


def test_every_package_is_a_room_on_the_architecture_page():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ROOMS)
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text("utf-8")
    assert re.findall(r"^\| `(\w+)/` \|", page, re.M) == ROOMS


def test_no_class_name_means_two_things():
    sources = (path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == []


def nodes_in(*folders):
    for path in (path for folder in folders for path in (PACKAGE.parent / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield path, node


def name_set_by(node):
    """The name that a node defines or assigns to, if it does."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return node.id if isinstance(node, ast.Name) else node.attr
    return None


def names_patched_by(node):
    """A test patches by handing a name to a call as a string, or by assigning to an attribute."""
    if isinstance(node, ast.Call):
        texts = (str(x.value) for x in node.args if isinstance(x, ast.Constant))
        # A lone argument must be a dotted path, as `mock.patch` takes.
        return {x for text in texts if len(node.args) > 1 or "." in text for x in text.split(".")}
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
        return {name_set_by(node)}
    return set()


def test_no_test_patches_a_private_name_of_ours():
    ours = {name_set_by(node) for _, node in nodes_in("feelscope", "bench")}
    private = {name for name in ours if name and re.match("_[a-zA-Z]", name)}
    patched = [
        f"{path.name}:{node.lineno} {name}"
        for path, node in nodes_in("tests")
        for name in names_patched_by(node) & private
    ]
    assert private and patched == []


def test_the_analysis_runs_no_model_and_draws_nothing():
    code = "import sys, feelscope.analysis.conclusions; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pandas" in loaded and not {"torch", "transformers", "matplotlib"} & set(loaded)


def test_help_imports_nothing_heavy():
    code = "import sys, feelscope.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "click" in loaded
    heavy = {"torch", "transformers", "numpy", "pandas", "h5py", "anthropic", "pydantic"}
    assert not heavy & set(loaded)


def commands(group=main, path="feelscope"):
    yield pytest.param(group, path, id=path)
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, f"{path} {name}")


@pytest.mark.parametrize(("command", "path"), list(commands()))
def test_every_help_has_an_example(command, path):
    # click keeps the help option that it first makes, so other settings would reach later tests.
    context = click.Context(command, **main.context_settings)
    assert f"  {path} " in command.get_help(context).partition("Example")[2]


@pytest.mark.parametrize("name", feelscope.__all__)
def test_every_public_name_is_there_and_documented(name):
    assert getattr(feelscope, name).__doc__
    assert f"feelscope.{name}" in (PACKAGE.parent / "docs" / "reference" / "python.md").read_text(
        "utf-8"
    )


FUNCTIONS = {"import": "import_run", "directions stories": "write_stories"}
FUNCTIONS |= {f"directions {x}": f"{x}_directions" for x in ("build", "check", "export", "import")}
FUNCTIONS |= {f"probe {x}": f"{x}_probe" for x in ("train", "score")}


@pytest.mark.parametrize(
    ("command", "path"), [x for x in commands() if not isinstance(x.values[0], click.Group)]
)
def test_every_option_is_a_keyword_with_the_same_default(command, path):
    name = path.removeprefix("feelscope ")
    keywords = inspect.signature(getattr(feelscope, FUNCTIONS.get(name, name))).parameters
    for option in (x for x in command.params if x.name not in ("dry_run", "pilot", "prices")):
        assert option.name in keywords
        if isinstance(option.default, str | int | float):
            assert option.default == keywords[option.name].default, option.name
