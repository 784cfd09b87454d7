"""CSV files in which text stays text."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from feelscope.files import atomic_path


def defuse(frame: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    texts = frame.select_dtypes(exclude=["number", "bool"]).columns
    return frame.assign(**{name: frame[name].map(_as_text) for name in texts})


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    write_csv_parts([frame], path)


def write_csv_parts(frames: Iterable[pd.DataFrame], path: Path) -> None:
    with csv_writer(path) as write:
        for frame in frames:
            write(frame)


@contextmanager
def csv_writer(path: Path) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that adds rows. The file appears whole, or not at all."""

    def write(frame: pd.DataFrame) -> None:
        defuse(frame).to_csv(file, index=False, header=not file.tell(), lineterminator="\r\n")

    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        yield write


def _as_text(value: object) -> object:
    risky = isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{value}" if risky else value
