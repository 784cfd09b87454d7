"""`feelscope serve`: vLLM's OpenAI server, with every reply watched."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from feelscope.device import choose_dtype
from feelscope.engine.options import GivenModel, ModelOptions
from feelscope.errors import UserError
from feelscope.files import as_path
from feelscope.generation.backends import BackendSpec
from feelscope.generation.interventions import Steers, interventions_of
from feelscope.generation.vllm.backend import require_steerable
from feelscope.generation.vllm.check import expected_readings
from feelscope.generation.vllm.serving.flags import FlagRun
from feelscope.generation.vllm.serving.process import Service, WatchedServer
from feelscope.generation.vllm.watched import is_checked
from feelscope.generation.watching import StopAbove, watch_of
from feelscope.reading.inputs import GivenDirections
from feelscope.reading.options import Layers

log = logging.getLogger(__name__)


def serve(
    *,
    model: GivenModel,
    watch: GivenDirections,
    revision: str | None = None,
    layers: Layers = None,
    stop_above: StopAbove = None,
    no_stop: bool = False,
    flags: str | Path = "flags",
    port: int = 8000,
    dtype: str = "auto",
    steer: Steers = None,
    clamp: Steers = None,
    force: bool = False,
    vllm_options: str | Sequence[str] = (),
) -> WatchedServer:
    """Start a watched server, and return once it accepts requests.

    The options are those of `feelscope serve`, and `vllm_options` are as on vLLM's command line.
    The server runs until `.close()`, the end of a `with` block, or the end of this program.
    """
    if (watching := watch_of(watch, layers, stop_above)) is None:
        raise UserError("`watch` must be directions or a probe.")
    loading = ModelOptions(model=model, revision=revision, dtype=dtype)
    checkpoint, dtype = loading.open(), choose_dtype(loading.dtype)
    watching.require_fit(checkpoint, force)
    interventions = interventions_of(steer, checkpoint, clamp, force)
    require_steerable(checkpoint, interventions)
    BackendSpec(checkpoint.name, "vllm").require_installed()
    folder = as_path(flags, "`flags`").absolute()
    flagged = FlagRun(folder, checkpoint.name, checkpoint.revision, interventions)
    if watching.limits:
        flagged.append()  # so that an unfit folder is refused now
    else:
        log.warning("No limit is set, so replies get readings, and none is stopped or flagged.")
    options = shlex.split(vllm_options) if isinstance(vllm_options, str) else vllm_options
    service = Service(
        model=checkpoint.name,
        revision=checkpoint.revision,
        template=checkpoint.template_of,
        name=str(model),
        dtype=dtype,
        watch=watching,
        stops=not no_stop,
        interventions=interventions,
        flags=flagged,
        port=port,
        options=[str(x) for x in options],
        check=expected_readings(checkpoint, dtype, watching) if is_checked() else None,
    )
    return WatchedServer(service)
