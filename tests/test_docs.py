"""The manual is run, and kept in step with the code."""

import json
import re
import shlex
from pathlib import Path

import click
import pandas as pd
import pytest
from click.testing import CliRunner

from feelscope.cli.main import main
from scripts.reference import FOLDER, pages

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), ROOT / "bench" / "README.md"]
PAGES += [ROOT / "feelscope" / "kernels" / "README.md"]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def follow_the_tutorial(text):
    """What each of its commands prints."""
    Path("first.toml").write_text(*blocks(text, "toml"))
    printed = []
    for line in blocks(text, "sh"):
        result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        printed.append(result.stdout)
    assert Path("first/report/index.html").is_file() and printed[1].count("«") == 5
    assert "distress" in set(pd.read_csv("readings.csv").direction)
    return printed


@pytest.mark.usefixtures("few_figures", "short_concept")
def test_the_tutorial_runs(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "tutorial.md").read_text("utf-8").replace(SMOL, str(tiny()))
    text = text.replace("SmolLM2-135M-Instruct", Path(tiny()).name).replace("= 32", "= 2")
    assert follow_the_tutorial(text)[0].startswith("tiny-llama · rejection-3: ")


@pytest.mark.hub
@pytest.mark.slow
def test_the_tutorial_finds_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    assert follow_the_tutorial(text)[0].startswith(*blocks(text, "text"))


@pytest.mark.hub
def test_the_notebook_prints_what_it_shows(smollm2, capsys):
    cells = json.loads((ROOT / "examples" / "library.ipynb").read_text("utf-8"))["cells"]
    names = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
        shown = [line for output in cell["outputs"] for line in output.get("text", [])]
        assert capsys.readouterr().out == "".join(shown)
    assert "said" in names


def test_the_reference_is_that_of_the_code():
    assert {x.name: x.read_text("utf-8") for x in FOLDER.iterdir()} == pages(), "make reference"


def test_the_manual_is_short():
    manual = [page for page in ROOT.glob("docs/**/*.md") if FOLDER not in page.parents]
    assert sum(len(page.read_text("utf-8").split()) for page in manual) < 16_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_have_their_options(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
        slugs = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
        assert not anchor or anchor in slugs, f"{file}#{anchor}"
    for line in re.findall(
        r"feelscope [a-z][^#\n]*", "".join(blocks(text, "sh")).replace("\\\n", "")
    ):
        command, words = main, line.partition(" -- ")[0].split()[1:]  # The rest is vLLM's.
        while isinstance(command, click.Group) and words[0] in command.commands:
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts}
        assert {word for word in words if word.startswith("--")} <= known, line
