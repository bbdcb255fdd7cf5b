"""Tensor parallelism: a `ModelRunner` in each of several processes, under torchrun.

The backend samples from rank 0's logits and broadcasts the token, so the ranks stay in step. The
ranks rendezvous through files in a private folder, and exit when the backend's socket closes.
"""

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from infermux.sdk import (
    LOOPBACK_INTERFACE,
    Device,
    EngineFailed,
    InfermuxError,
    Variant,
    device_masks,
)
from infermux_plugins.transformers.loading import load_model
from infermux_plugins.transformers.multimodal import MediaEncoders
from infermux_plugins.transformers.runner import ModelRunner, RunRequest, StepListener

_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5
_UNIX = getattr(socket, "AF_UNIX", 0)


def _send(link: connection.Connection, message: object) -> None:
    link.send_bytes(pickle.dumps(message))


class ParallelRunner:
    def __init__(
        self, variant: Variant, devices: Sequence[Device], count: int, threads: int
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="infermux-"))
        self._links: list[connection.Connection] = []
        env = os.environ | device_masks(devices)
        env |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK_INTERFACE)
        env |= {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTHONSAFEPATH": "1",
            "OMP_NUM_THREADS": str(threads),
            # torchrun's TCP store would listen on every interface.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(count)),
            *("--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"),
            *("--rdzv-endpoint", str(self._folder / "agents"), "--local-addr", "127.0.0.1"),
            *("--log-dir", str(self._folder), "--module", __name__, str(self._folder)),
        ]
        with socket.create_server(str(self._folder / "socket"), family=_UNIX) as server:
            self._process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL)
            try:
                self._accept(server, count)
                self._broadcast((variant, devices[0], threads))
                self._gather()
            except BaseException:
                self.close()
                raise

    def _accept(self, server: socket.socket, count: int) -> None:
        server.settimeout(_POLL_SECONDS)
        while len(self._links) < count:
            if self._process.poll() is not None:
                cause = f"torchrun exited with status {self._process.returncode}."
                raise EngineFailed(cause, "See its log for the reason.")
            with contextlib.suppress(TimeoutError):
                self._links.append(connection.Connection(server.accept()[0].detach()))

    def _broadcast(self, message: object) -> None:
        for link in self._links:
            _send(link, message)

    def _gather(self) -> Any:
        """Wait for a message from every rank, and return rank 0's. The others send None."""
        answer, waiting = None, list(self._links)
        while waiting:
            for link in connection.wait(waiting):
                assert isinstance(link, connection.Connection)
                waiting.remove(link)
                try:
                    message = pickle.loads(link.recv_bytes())
                except (EOFError, OSError):
                    raise ChildProcessError("a tensor-parallel process ended") from None
                if isinstance(message, InfermuxError):
                    raise message
                answer = answer if message is None else message
        return answer

    def run(self, request: RunRequest, listener: StepListener) -> None:
        self._broadcast(request)
        while (answer := self._gather()) is not None:
            if isinstance(answer, int):
                self._broadcast(listener.on_prefill(answer))
            else:
                self._broadcast(listener.on_logits(answer))

    def close(self) -> None:
        for link in self._links:
            link.close()
        # torchrun ends its workers when it is told to stop.
        self._process.terminate()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


class _RankListener:
    """Relays a rank's steps to the backend's own `StepListener`."""

    def __init__(self, link: connection.Connection, first: bool) -> None:
        self._link, self._first = link, first

    def ask(self, message: object) -> Any:
        _send(self._link, message if self._first else None)
        return pickle.loads(self._link.recv_bytes())

    def on_prefill(self, cached: int) -> bool:
        return bool(self.ask(cached))

    def on_logits(self, logits: NDArray[np.float32]) -> int | None:
        token: int | None = self.ask(logits)
        return token


def cpus_for(rank: int, ranks: int, sockets: dict[int, int]) -> set[int]:
    """Return a rank's CPUs: one socket's, for its local memory, if the ranks divide evenly."""
    names = sorted(set(sockets.values()))
    if ranks % len(names):
        return set(sockets)
    return {cpu for cpu, name in sockets.items() if name == names[rank * len(names) // ranks]}


def _pin_to_socket(rank: int, ranks: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            path = "/sys/devices/system/cpu/cpu{}/topology/physical_package_id"
            sockets = {n: int(Path(path.format(n)).read_text()) for n in os.sched_getaffinity(0)}
            os.sched_setaffinity(0, cpus_for(rank, ranks, sockets))


def _run_rank(folder: Path) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    link: Any = connection.Client(str(folder / "socket"), "AF_UNIX")
    variant, device, threads = pickle.loads(link.recv_bytes())
    if device.kind == "cpu":
        _pin_to_socket(rank, ranks)
    else:
        torch.accelerator.set_device_index(rank)
    backend = {"cpu": "gloo", "intel-gpu": "xccl"}.get(device.kind, "nccl")
    store = (folder / "ranks").as_uri()
    torch.distributed.init_process_group(backend, store, rank=rank, world_size=ranks)
    try:
        model = load_model(variant, device, threads, ranks)
        runner = ModelRunner(model, MediaEncoders.of(variant), variant.options.batch)
    except InfermuxError as error:
        _send(link, error.fresh())
        return
    relay = _RankListener(link, rank == 0)
    while True:
        runner.run(relay.ask(None), relay)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _run_rank(Path(sys.argv[1]))
