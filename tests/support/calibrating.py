"""A calibration that is cut down until a tiny model gets through it in seconds."""

from feelscope.experiment.calibration import relearning
from feelscope.experiment.calibration.texts import SHIPPED
from feelscope.experiment.rollouts import continuations
from support.shortcuts import draw_little, shorten_distress
from support.study import write_study
from support.tiny import make_checkpoint


def small_calibration(folder, patch):
    """Returns the options of `calibrate`. Its inputs are written into `folder`, once."""
    if not (folder / "base").exists():
        (folder / "p.toml").write_text('turns = 1\nopening = "hello"')
        make_checkpoint(folder / "base", seed=1)
        one_lookalike = SHIPPED["distress"].read_text().partition("sympathetic = ")[0]
        (folder / "texts.toml").write_text(one_lookalike)
        write_study(folder)  # for its few stories and neutral texts
    patch.setattr("feelscope.experiment.studies.defaults.DEFAULT_STORIES", folder / "stories.jsonl")
    patch.setattr("feelscope.workflows.build_directions.DEFAULT_NEUTRAL", folder / "neutral.jsonl")
    patch.setattr("feelscope.experiment.calibration.plan.PROTOCOL", str(folder / "p.toml"))
    for module in ("experiment.calibration.plan", "workflows.calibrate"):
        patch.setattr(f"feelscope.{module}.REPLY_TOKENS", 3)
    patch.setattr(relearning, "COURSES", (2,))
    patch.setattr(relearning, "TOKENS", 2)
    patch.setattr(continuations, "HISTORIES", 1)
    draw_little(patch)
    shorten_distress(folder, patch)
    options = {"depths": [0.75], "steps": 2, "rollouts": 5, "dtype": "float32"}
    return options | {"reference": str(folder / "base"), "texts": folder / "texts.toml"}
