"""These run a real Ray, on loopback."""

import ipaddress
import logging
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import feelscope
from feelscope.engine.cluster import PRIVATE, _join, start_private
from feelscope.engine.workers import Workers
from support import needs
from support.adapters import write_adapter
from support.projecting import random_chats, read_file, write_directions, write_lines
from support.reference import relative_error

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Under a $TMPDIR as long as a scheduler's, in which no socket's name would fit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("scratch-of-a-job-" * 3)))
        yield start_private(2)
    ray.shutdown()


@needs.two_workers
def test_rows_do_not_depend_on_the_workers_nor_on_whose_ray_it_is(address, tiny, tmp_path):
    source = write_lines(tmp_path / "chats.jsonl", random_chats(300))
    directions, model = write_directions(tmp_path / "set.safetensors"), tiny("gemma4")
    (alone,) = feelscope.project(
        source, directions, model=model, out=tmp_path, dtype="float32", workers=1
    )
    words = f"project {source} --directions {directions} --model {model} --dtype float32"
    words += f" --out {tmp_path / 'ray'} --workers 2 --ray-address {address}"
    # Without PRIVATE, Ray would swap the loopback address for this machine's outer one.
    env = os.environ | PRIVATE | {"RAY_AUTH_MODE": "token"}
    command = [sys.executable, "-m", "feelscope", *words.split()]
    printed = subprocess.check_output(command, env=env, text=True, timeout=300)
    assert printed == f"{tmp_path / 'ray' / 'set.h5'}\n"
    want, found = read_file(alone), read_file(printed.strip())
    assert found["conversation"] == want["conversation"]
    assert relative_error(found["projections"], want["projections"]) < 2e-5


@pytest.mark.slow
def test_workers_run_the_transformers_engine_and_an_adapter(address, tiny, tmp_path):
    arguments = (
        write_lines(tmp_path / "chats.jsonl", random_chats(150)),
        tmp_path / "set.safetensors",
    )
    write_directions(arguments[1])
    options = {"model": write_adapter(tiny("mistral"), tmp_path / "adapter"), "dtype": "float32"}
    alone, shared = (
        read_file(*feelscope.project(*arguments, out=tmp_path / str(n), workers=n, **options))
        for n in (1, 2)
    )
    assert relative_error(shared["projections"], alone["projections"]) < 2e-5


def test_a_dead_workers_tasks_are_done_again_and_warnings_reach_the_user(address, tmp_path, caplog):
    def load():
        log = logging.getLogger("feelscope.engine")
        log.warning("while loading")

        def square(n):
            log.warning("%d%% done", n)
            if n == 3 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if n < 0:
                raise feelscope.UserError("no negatives")
            return n * n

        return square

    with Workers.choose(2).start(load, threads=2) as pool:
        assert sorted(pool.map(range(9))) == [(n, n * n) for n in range(9)]
        assert (tmp_path / "died").exists()
        assert {"while loading", "5% done"} <= set(caplog.messages)
        with pytest.raises(feelscope.UserError, match=r"^no negatives$"):
            list(pool.map([-1]))


def test_more_workers_than_room_is_refused(address):
    with pytest.raises(feelscope.UserError, match="--workers 99"), Workers.choose(99).start(int):
        pass


def listening(pid):
    """The local addresses of a process's listening TCP sockets."""
    links = {str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
    for table in ("tcp", "tcp6"):
        for fields in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in links:
                raw = bytes.fromhex(fields[1].partition(":")[0])
                ip = ipaddress.ip_address(
                    b"".join(raw[n : n + 4][::-1] for n in range(0, len(raw), 4))
                )
                yield getattr(ip, "ipv4_mapped", None) or ip


def test_a_local_ray_listens_on_loopback_only_and_has_no_dashboard(address):
    processes = ray._private.worker._global_node.all_processes
    assert "dashboard" not in processes
    pids = [os.getpid(), *(info.process.pid for group in processes.values() for info in group)]
    addresses = [ip for pid in pids for ip in listening(pid)]
    assert len(addresses) >= 3 and all(ip.is_loopback for ip in addresses)


def test_every_gpu_is_used_by_default_and_a_missing_ray_names_its_install(monkeypatch, caplog):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    assert Workers.choose(None).count == 8
    monkeypatch.setattr("feelscope.engine.workers.find_spec", lambda _: None)
    assert not Workers.choose(None).uses_ray and "1 of 8 GPUs" in caplog.text
    with pytest.raises(feelscope.UserError, match=r"pip install .*\[ray\]"):
        Workers.choose(2)


def test_an_address_where_nothing_listens_is_refused_at_once():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(feelscope.UserError, match=r"Cannot join.*refused"):
            _join(f"127.0.0.1:{ours.getsockname()[1]}")
