"""Saving a benchmark's rows with the hardware and versions that gave them."""

import platform
import re
import sys
from datetime import date
from importlib import metadata
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import click
import torch
from rich.console import Console
from rich.table import Table

from feelscope.files import read_json, write_json

Measurement = dict[str, Any]
PACKAGES = ("torch", "triton", "transformers", "vllm")

out_option = click.option(
    "--out", type=click.Path(path_type=Path), default="bench/results", show_default=True
)


def machine() -> Measurement:
    info = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    vectors = torch.backends.cpu.get_cpu_capability()
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": f"{cpu[1] if cpu else platform.machine()}, {vectors}",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
    } | {name: metadata.version(name) for name in PACKAGES if find_spec(name)}


def save(name: str, rows: list[Measurement], out: Path) -> Path:
    record = {"date": str(date.today()), "arguments": sys.argv[1:], **machine(), "rows": rows}
    out.mkdir(parents=True, exist_ok=True)
    _set_aside(name, out)
    path = out / f"{name}.json"
    write_json(path, record)
    return path


def update(path: Path, **parts: Any) -> None:
    """Replace parts of a saved record. A kill leaves either the old record or the new one."""
    write_json(path, read_json(path) | parts)


def _set_aside(name: str, out: Path) -> None:
    """An earlier run may have had other settings, so it is kept, as NAME.1, NAME.2 and so on."""
    number = next(n for n in count(1) if not (out / f"{name}.{n}.json").exists())
    for suffix in ("json", "png"):
        if (earlier := out / f"{name}.{suffix}").exists():
            earlier.rename(out / f"{name}.{number}.{suffix}")


def show(title: str, rows: list[Measurement]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, title=title, title_justify="left", box=None)
    for row in rows:
        table.add_row(*(_cell(row.get(key)) for key in columns))
    Console(width=200, markup=False).print(table)


def bar_chart(rows: list[Measurement], label: str, value: str, path: Path) -> None:
    """A bare GPU node may lack matplotlib. The JSON has every figure, so it goes without."""
    if not find_spec("matplotlib"):
        click.echo(f"No matplotlib here, so {path.name} was not drawn.", err=True)
        return
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.get(value) is not None]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes, found = figure.subplots(), machine()
    bars = axes.barh(range(len(rows)), [row[value] for row in rows], color="#3b6ea5")
    axes.bar_label(bars, [_cell(row[value]) for row in rows], padding=3)
    axes.set_yticks(range(len(rows)), [str(row[label]) for row in rows])
    axes.set(xlabel=value, title=found["gpu"] or f"{found['cpu']}, {found['threads']} threads")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    figure.savefig(path, dpi=150)


def _cell(value: Any) -> str:
    if isinstance(value, int) or (isinstance(value, float) and value >= 1000):
        return f"{value:,.0f}"
    return f"{value:.3g}" if isinstance(value, float) else str(value or "")
