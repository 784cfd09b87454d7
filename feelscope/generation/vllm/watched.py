"""What starts an engine watched, whether it is our own or that of vLLM's server.

The worker projects the token that each step samples from (`capture.py`). The scheduler gives that
reading to the token's output, and holds it to the limits (`scheduler.py`).
"""

import json
import os
import pickle
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from feelscope.device import default_device
from feelscope.errors import UserError
from feelscope.generation.base import Crossing
from feelscope.generation.watching import Watch
from feelscope.models.architecture import FAMILIES
from feelscope.models.checkpoint import Checkpoint

WORKER = "feelscope.generation.vllm.worker.HookedWorker"
SCHEDULER = "feelscope.generation.vllm.scheduler.WatchingScheduler"
HANDOVER = "FEELSCOPE_WATCH"  # the environment variable that names the watch's file
STOPPED = "feelscope:"  # begins the `stop_reason` of a reply that crossed a limit


def hooked_arguments(arguments: Mapping[str, Any], **hooks: Any) -> dict[str, Any]:
    """vLLM's arguments, with our worker and what it should hook."""
    # additional_config is part of the key of vLLM's compile cache; worker_cls is not.
    config = (arguments.get("additional_config") or {}) | hooks
    return {"worker_cls": WORKER, **arguments, "additional_config": config}


def watched_arguments(
    arguments: Mapping[str, Any], checkpoint: Checkpoint, watch: Watch
) -> dict[str, Any]:
    """vLLM's arguments for a watched engine, which must be started inside `handed_over`."""
    require_known_state(checkpoint, "watch")
    if arguments.get("scheduler_cls"):
        raise UserError("vLLM cannot be watched with a scheduler_cls of your own. Leave it out.")
    # The check of the readings makes the model write a text that we have read already.
    replay = {"enable_trace_replay": True} if is_checked() else {}
    hooked = hooked_arguments(arguments, feelscope_layers=watch.layers)
    return hooked | replay | {"scheduler_cls": SCHEDULER}


def is_checked() -> bool:
    """Whether a watched engine checks its readings first. Only a GPU replays graphs."""
    return default_device().type == "cuda"


def require_known_state(checkpoint: Checkpoint, verb: str) -> None:
    """We take a block's two outputs to sum to its state. In Cohere's, for one, they do not."""
    if (family := checkpoint.config.model_type) not in FAMILIES:
        raise UserError(
            f"vLLM cannot {verb} {checkpoint.name}: we do not know where it holds the state of a "
            f"{family} model. Use --backend transformers."
        )


def require_watchable(config: Any) -> None:
    """Refuse a VllmConfig under which a step's rows are not simply its requests' tokens."""
    parallel = config.parallel_config
    context = parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size
    features = {
        "speculative decoding": config.speculative_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": context > 1,
        "micro-batches": parallel.use_ubatching,
        "experts that split the sequence": parallel.use_sequence_parallel_moe,
        "a KV connector": config.kv_transfer_config,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "a monokernel": config.kernel_config.monokernel,
        "enable_return_routed_experts": config.aux_output_config.enabled,  # we use its fields
        "a model that does not generate": config.model_config.runner_type != "generate",
    }
    if used := [name for name, setting in features.items() if setting]:
        raise UserError(f"vLLM cannot be watched with {' or '.join(used)}.")


@contextmanager
def handed_over(watch: Watch) -> Iterator[str]:
    """Offer the watch to an engine that starts meanwhile, in this process or in a child.

    It yields a secret key. A request whose `extra_args` has that key is held to the limits under
    it, and not to the watch's own. No client of a server knows the key.
    """
    key = secrets.token_hex()
    with TemporaryFile() as file:  # which has no name, so a start that is killed leaves nothing
        pickle.dump((watch, key), file)
        file.flush()
        # Not in vLLM's arguments, where each new path would miss the compile cache.
        os.environ[HANDOVER] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        try:
            yield key
        finally:
            os.environ.pop(HANDOVER, None)


def received() -> tuple[Watch, str]:
    """The watch and the key of `handed_over`."""
    watch, key = pickle.loads(Path(os.environ[HANDOVER]).read_bytes())
    return watch, key


def stop_reason_of(crossing: Crossing) -> str:
    return STOPPED + json.dumps(crossing)


def crossing_in(output: Any) -> Crossing | None:
    """The crossing that ended a CompletionOutput or an EngineCoreOutput, if one did."""
    # Under another `finish_reason`, the `stop_reason` may be a stop string that a client chose.
    reason = str(output.stop_reason)
    if str(output.finish_reason) == "abort" and reason.startswith(STOPPED):
        return Crossing(*json.loads(reason.removeprefix(STOPPED)))
    return None
