"""The look that all figures share, and saving them."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feelscope.files import atomic_path

INK, MUTED, FAINT = "#1f2430", "#6b7280", "#e6e8ec"
TREATED, CONTROL, REFERENCE = "#d1495b", "#2a6f97", "#a3a9b5"
# Told apart by lightness as well as hue, for readers who do not see red and green.
PALETTE = (TREATED, CONTROL, "#e9a23b", "#3d9a8b", "#7b5ea7", "#8c5a3c", "#6cb4e0", "#4b5563")
WIDTH = 10.0  # inches

_STYLE: dict[Any, Any] = {
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "font.size": 10,
    "text.parse_math": False,  # labels hold users' text
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": REFERENCE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "xtick.color": REFERENCE,
    "ytick.color": REFERENCE,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.1,
    "svg.fonttype": "none",  # text stays editable
    "svg.hashsalt": "feelscope",  # the same data gives the same file
}


@contextmanager
def house_style() -> Iterator[None]:
    """Draw and save figures inside this. It sets the user's own matplotlibrc aside."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # browsers have more fonts than we do
        yield


def colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def grid(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, each `height` inches tall."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, n + 1) for n in range(count)]


def legend_below(axis: Axes, entries: Mapping[str, Any]) -> None:
    """Below its panel, a legend can hide no data."""
    handles, labels = list(entries.values()), list(entries)
    axis.legend(handles, labels, loc="upper left", bbox_to_anchor=(0, -0.2), borderaxespad=0)


def fit(text: str, width: int) -> str:
    """Text wrapped to at most three lines, and safe inside an SVG file."""
    printable = "".join(c if c.isprintable() else " " for c in text)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…")


def save(figure: Figure, stem: Path) -> Path:
    """Write STEM.png and STEM.svg, and return the latter."""
    png, svg = (stem.with_name(f"{stem.name}.{suffix}") for suffix in ("png", "svg"))
    with atomic_path(png) as temporary:
        figure.savefig(temporary, format="png", dpi=200)
    figure.set_layout_engine("none")  # laying out takes half the time, and is done
    with atomic_path(svg) as temporary:
        figure.savefig(temporary, format="svg", metadata={"Date": None})
    return svg
