"""Ways to make a study quick, for the tests that are about neither its figures nor its texts."""

from dataclasses import replace
from functools import cached_property

from feelscope.experiment.concepts import DISTRESS, Concept

# The lines that are kept of each file. These pairs and controls still have every rival.
KEPT = {"pairs": slice(0, 10), "controls": slice(0, 10, 2), "openings": slice(0, 2)}


def shorten_distress(folder, patch):
    """Cut the default concept's texts down, in place, since many modules hold that one object."""
    files = {name: folder / getattr(DISTRESS, name).name for name in KEPT}
    for name, path in files.items():
        if not path.exists():
            lines = getattr(DISTRESS, name).read_text("utf-8").splitlines(keepends=True)
            path.write_text("".join(lines[KEPT[name]]), "utf-8")
    short = replace(DISTRESS, **files)
    cached = [name for name, x in vars(Concept).items() if isinstance(x, cached_property)]
    for name in [*files, *cached]:
        patch.setitem(vars(DISTRESS), name, getattr(short, name))


def draw_little(patch):
    patch.setattr("feelscope.reporting.drawing.MOST_MODELS", 0)
    patch.setattr("feelscope.reporting.drawing.rating_charts", lambda *_: ())
    for name in ("turns_chart", "models_chart"):
        patch.setattr(f"feelscope.reporting.drawing.{name}", lambda *_: None)
