"""The server's own process, which runs vLLM's server with our plugin."""

import asyncio
import ipaddress
import logging
import os
import pickle
import signal
import socket
import threading
import time
import traceback
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from feelscope.errors import UserError
from feelscope.generation.vllm import engine as offline
from feelscope.generation.vllm.backend import model_arguments
from feelscope.generation.vllm.process import GRACE
from feelscope.generation.vllm.serving.flags import FlagLog
from feelscope.generation.vllm.serving.process import Service
from feelscope.generation.vllm.watched import handed_over, hooked_arguments, watched_arguments
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint

LOOPBACK = "127.0.0.1"
# vLLM's processes would otherwise listen for each other on the machine's public address.
ENVIRONMENT = {
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
DOOR = "feelscope.generation.vllm.serving.door.Door"
# These choose another model, server or machine, or run a model's calls before they are judged.
REFUSED = ["model", "model_tag", "revision", "lora_modules", "tool_server"]
REFUSED += ["headless", "grpc", "api_server_count", "tokens_only", "nnodes"]

log = logging.getLogger(__name__)


def serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    service = pickle.loads(pipe.recv_bytes())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_end_with_caller, args=(pipe,), daemon=True).start()
    try:
        with suppress(KeyboardInterrupt), TemporaryDirectory(prefix="feelscope-") as scratch:
            _run(service, Path(scratch), pipe)
    except Exception as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It would only interrupt the cleaning up.
        if not isinstance(error, UserError):
            traceback.print_exc()
        pipe.send(("failed", str(error).strip() or type(error).__name__))


def _end_with_caller(pipe: Connection) -> None:
    with suppress(EOFError, OSError):
        pipe.recv_bytes()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)


def _run(service: Service, scratch: Path, pipe: Connection) -> None:
    checkpoint = Checkpoint(service.model, service.revision, service.template)
    offline.set_environment(ENVIRONMENT)
    import uvloop
    from vllm import plugins
    from vllm.entrypoints.launchers.api_server.entry import run_server_worker, setup_server

    args = server_arguments(service, checkpoint, scratch)
    address, listener = setup_server(args, reuse_port=False)
    watch = service.watch if service.stops else replace(service.watch, limits=())
    with listener, handed_over(watch) as key:
        plugin = Plugin(service, checkpoint, scratch, key, listener, pipe)
        # vLLM's own loader would log a plugin's failure, and serve without it.
        plugins.load_endpoint_plugins = lambda _tasks: [plugin]
        uvloop.run(run_server_worker(address, listener, args))


def server_arguments(service: Service, checkpoint: Checkpoint, scratch: Path) -> Namespace:
    """vLLM's settings. The operator's options win over ours, but cannot take the watch off."""
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    ours = model_arguments(checkpoint, service.dtype)
    ours |= {"host": LOOPBACK, "port": service.port, "served_model_name": [service.name]}
    if checkpoint.adapter:
        from feelscope.generation.vllm.adapter import write_for_vllm

        write_for_vllm(checkpoint, scratch)
    if checkpoint.adapter or checkpoint.template_of:  # either of which may bring a tokenizer
        checkpoint.tokenizer.save_pretrained(scratch / "tokenizer")
        ours["tokenizer"] = str(scratch / "tokenizer")
    parser = make_arg_parser(FlexibleArgumentParser(prog="vLLM", usage="vllm serve --help"))
    parser.set_defaults(**ours)
    plain, args = parser.parse_args([]), parser.parse_args(list(service.options))
    given = {name: x for name, x in vars(args).items() if x != getattr(plain, name, None)}
    if refused := [name for name in REFUSED if name in given]:
        raise UserError(f"a watched server cannot take vLLM's option {refused[0]}")
    slots = Counter(x.layer for x in service.interventions)
    hooked = hooked_arguments(given, feelscope_slots=sorted(map(list, slots.items())))
    vars(args).update(watched_arguments(hooked, checkpoint, service.watch))
    args.middleware = [*args.middleware, DOOR]  # the last is the outermost
    configure_logging_from_args(args)
    validate_parsed_serve_args(args)
    return args


@dataclass
class Plugin:
    """An endpoint plugin of vLLM's. It is called once the engine is up, before any request."""

    service: Service
    checkpoint: Checkpoint
    scratch: Path
    key: str  # that lifts the limits, for the check alone
    listener: socket.socket
    pipe: Connection

    def attach_router(self, app: Any) -> None:
        """We add no route."""

    async def init_state(self, engine: Any, state: Any, args: Namespace) -> None:
        from feelscope.generation.vllm.serving.handlers import Rules, watch_handlers

        service = self.service
        adapter = await self._load_adapter(engine) if self.checkpoint.adapter else None
        if service.check:
            await self._check(engine, adapter)
        # This also fails on a worker without our hooks.
        await engine.collective_rpc(
            "set_interventions", args=(pickle.dumps(service.interventions),)
        )
        keys = [key for key in args.api_key or [os.environ.get("VLLM_API_KEY")] if key]
        chat = Chat(self.checkpoint, documents=True)
        flags = FlagLog(service.flags, chat, keys)
        watch_handlers(state, Rules(service.watch, service.stops, chat.stop_ids, flags, adapter))
        state.feelscope_keys = keys
        self.listener.listen()  # so that a client's first request waits, and is not turned away
        self.pipe.send(("ready", self._url(args, keys)))

    async def _load_adapter(self, engine: Any) -> Any:
        request = offline.adapter_request(str(self.scratch))
        await engine.add_lora(request)
        offline.require_all_used(await engine.collective_rpc("unused_modules"))
        return request

    async def _check(self, engine: Any, adapter: Any) -> None:
        async def written(number: int, ids: list[int], sampling: Any) -> Any:
            prompt = {"type": "token", "prompt_token_ids": ids}
            results = engine.generate(prompt, sampling, f"check-{number}", lora_request=adapter)
            return [result async for result in results][-1].outputs[0]

        check = self.service.check
        requests = enumerate(check.requests(self.key))
        outputs = await asyncio.gather(*(written(n, *request) for n, request in requests))
        check.verify(outputs, engine.vllm_config)
        if not await engine.reset_prefix_cache(reset_running_requests=True):  # It was unsteered.
            raise RuntimeError("it could not clear its prefix cache")

    def _url(self, args: Namespace, keys: list[str]) -> str:
        if args.uds:
            return f"unix:{args.uds}"
        host, port, *_ = self.listener.getsockname()
        if not (keys or ipaddress.ip_address(host).is_loopback):
            log.warning("Anybody who can reach %s may use the model. Set VLLM_API_KEY.", host)
        scheme = "https" if args.ssl_keyfile and args.ssl_certfile else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}/v1"
