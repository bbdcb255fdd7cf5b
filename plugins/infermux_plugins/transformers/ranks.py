"""Tensor parallelism: a `Runner` in each of several processes, under torchrun.

The gateway's side samples from the first one's logits and tells them all the token, so they stay
in step. They meet through files in a private folder, and exit when its socket closes.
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
from infermux_plugins.transformers.runner import Listener, Order, Runner

_POLL_SECONDS, _EXIT_SECONDS = 0.2, 5
_UNIX = getattr(socket, "AF_UNIX", 0)


def _send(link: connection.Connection, message: object) -> None:
    link.send_bytes(pickle.dumps(message))


class Ranks:
    def __init__(
        self, variant: Variant, devices: Sequence[Device], count: int, threads: int
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="infermux-"))
        self._links: list[connection.Connection] = []
        loopback = LOOPBACK_INTERFACE
        env = os.environ | device_masks(devices)
        env |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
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
                self._tell((variant, devices[0], threads))
                self._hear()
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

    def _tell(self, message: object) -> None:
        for link in self._links:
            _send(link, message)

    def _hear(self) -> Any:
        """What the first rank says, once every rank has spoken. The others say None."""
        said, waiting = None, list(self._links)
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
                said = said if message is None else message
        return said

    def run(self, order: Order, listener: Listener) -> None:
        self._tell(order)
        while (said := self._hear()) is not None:
            self._tell(
                listener.prefilling(said) if isinstance(said, int) else listener.choose(said)
            )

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


class _Relay:
    """A rank's `Listener`."""

    def __init__(self, link: connection.Connection, first: bool) -> None:
        self._link, self._first = link, first

    def ask(self, message: object) -> Any:
        _send(self._link, message if self._first else None)
        return pickle.loads(self._link.recv_bytes())

    def prefilling(self, cached: int) -> bool:
        return bool(self.ask(cached))

    def choose(self, logits: NDArray[np.float32]) -> int | None:
        token: int | None = self.ask(logits)
        return token


def cpus_for(rank: int, ranks: int, sockets: dict[int, int]) -> set[int]:
    """A rank keeps to one socket, and so to its memory, if they divide evenly."""
    names = sorted(set(sockets.values()))
    if ranks % len(names):
        return set(sockets)
    return {cpu for cpu, name in sockets.items() if name == names[rank * len(names) // ranks]}


def _pin(rank: int, ranks: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            path = "/sys/devices/system/cpu/cpu{}/topology/physical_package_id"
            sockets = {n: int(Path(path.format(n)).read_text()) for n in os.sched_getaffinity(0)}
            os.sched_setaffinity(0, cpus_for(rank, ranks, sockets))


def _serve(folder: Path) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    link: Any = connection.Client(str(folder / "socket"), "AF_UNIX")
    variant, device, threads = pickle.loads(link.recv_bytes())
    if device.kind == "cpu":
        _pin(rank, ranks)
    else:
        torch.accelerator.set_device_index(rank)
    backend = {"cpu": "gloo", "intel-gpu": "xccl"}.get(device.kind, "nccl")
    store = (folder / "ranks").as_uri()
    torch.distributed.init_process_group(backend, store, rank=rank, world_size=ranks)
    try:
        model = load_model(variant, device, threads, ranks)
        runner = Runner(model, MediaEncoders.of(variant), variant.options.batch)
    except InfermuxError as error:
        _send(link, error.fresh())
        return
    relay = _Relay(link, rank == 0)
    while True:
        runner.run(relay.ask(None), relay)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Path(sys.argv[1]))
