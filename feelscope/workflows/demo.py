"""`feelscope demo`."""

from pathlib import Path

from feelscope.workflows.report import Report
from feelscope.workflows.study import study


def demo(out: str | Path = "demo", *, overwrite: bool = False) -> Report:
    """Run the small shipped study on SmolLM2-135M-Instruct. It needs no GPU and no key."""
    return study("demo", out, workers=1, overwrite=overwrite)
