"""`feelscope rollout`: play a protocol against a model, into a run folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from feelscope.engine.options import GivenModel
from feelscope.errors import UserError
from feelscope.experiment.rollouts.plan import RolloutOptions, RolloutPlan
from feelscope.experiment.rollouts.queue import RolloutQueue
from feelscope.keywords import keywords_of
from feelscope.reading.options import Layers
from feelscope.store.run import Run

if TYPE_CHECKING:
    from feelscope.generation.watching import StopAbove
    from feelscope.reading.inputs import GivenDirections


@keywords_of(RolloutOptions, without=["template"])
def rollout(
    *,
    model: GivenModel,
    protocol: str | Path,
    rollouts: int,
    out: str | Path,
    watch: "GivenDirections | None" = None,
    layers: Layers = None,
    stop_above: "StopAbove" = None,
    no_stop: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Run:
    """Make or complete the run at `out`. The options are those of `feelscope rollout`.

    The result has `.folder` and `.conversations()`. With a reader as `model`, nothing is loaded.
    `watch`, `layers` and `stop_above` also take what a reader's `generate` does.
    """
    chosen, watched = RolloutOptions(model=model, **options), None
    if no_stop and stop_above:
        raise UserError("Give either --stop-above or --no-stop.")
    if watch is not None or layers is not None or stop_above:
        from feelscope.generation.watching import watch_of  # imports torch

        watched = watch_of(watch, layers, False if no_stop else stop_above)
    plan = RolloutPlan(str(model), protocol, rollouts, Path(out), chosen, watch=watched)
    with RolloutQueue() as queue:
        queue.add(plan, overwrite)
        queue.play()
    return Run(out)
