"""Gateways in processes of their own that pool their memory, on loopback or in namespaces."""

import contextlib
import subprocess
import sys

import psutil

from infermux.testing import wait_until
from tests.api.support import bearer, ok
from tests.assets import llama_cpp
from tests.support import alive, config_file, echo_server, free_port, serving

LENDING_KEY, ADMIN_KEY = "lending-key", "admin-key"
PEER_TIMEOUT_SECONDS = 8


class Machine:
    """Beside any `models`, it serves `echo`, which needs no other machine."""

    def __init__(
        self, folder, mebibytes, models=None, *, host="127.0.0.1", prefix=(), env=(), **tables
    ):
        self.folder, self.host, self.port, self.prefix = folder, host, free_port(), prefix
        self.url = f"http://{host}:{self.port}"
        folder.mkdir(parents=True)
        llama_cpp.install_into(folder)
        keys = [{"name": "desk", "key": LENDING_KEY, "lend_devices": True}]
        self._env = {"INFERMUX_HOME": str(folder), "A_SECRET": "secret", **dict(env)}
        server = {"api_keys": keys, "admin_keys": [ADMIN_KEY], "probe_interval": 1}
        self._tables = {
            "server": server | tables.pop("server", {}),
            "devices": {"cpu": {"memory": f"{mebibytes}MiB"}},
            "pool": {"timeout": PEER_TIMEOUT_SECONDS},
            "models": {"echo": echo_server() | {"memory": "1MiB"}, **(models or {})},
            **tables,
        }
        self._running = contextlib.ExitStack()

    def borrow_from(self, **urls):
        keys = {"borrow_devices": True, "only": [], "options": {"api_key": LENDING_KEY}}
        self._tables["remotes"] = {
            name: {"source": f"{url}/v1", **keys} for name, url in urls.items()
        }

    def start(self):
        self.stop()
        config = config_file(self.folder, **self._tables)
        self.gateway, self.process = self._running.enter_context(
            serving(
                *("--config", config, "--host", self.host, "--port", self.port),
                command=(*self.prefix, sys.executable, "-m", "infermux"),
                env=self._env,
                stderr=self._running.enter_context((self.folder / "log").open("a")),
            )
        )
        self.gateway.http.headers.update(bearer(ADMIN_KEY))
        return self

    def stop(self):
        self._running.close()

    __enter__ = start

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(f"{self.folder.name}:", (self.folder / "log").read_text()[-6000:])

    def admin(self, route, **body):
        method = "POST" if body else "GET"
        return ok(self.gateway.http.request(method, f"/admin/{route}", json=body or None))

    def reserved(self):
        """The bytes on each device that has any, but for those of `echo`."""
        instances = (one for one in self.admin("ps")["instances"] if one["model"] == "echo")
        own = sum(one["memory"]["cpu"] for one in instances)
        sizes = {one["device"]["id"]: one["reserved"] for one in self.admin("devices")["devices"]}
        sizes["cpu"] -= own
        return {name: size for name, size in sizes.items() if size}

    def rpc_servers(self):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.name() == "ggml-rpc-server" and alive(child.pid):
                    found.append(child)
        return found

    def wait_for_peers(self):
        wait_until(lambda: not any(peer["problem"] for peer in self.admin("devices")["peers"]))

    def serves_its_own_model(self):
        return self.gateway.http.post("/admin/load", json={"model": "echo"}).is_success


class Network:
    """Namespaces on one bridge. The bridge has an address too, by which a test reaches them."""

    def __init__(self, name, subnet):
        self._name, self._subnet, self._hosts = name, subnet, []

    def __enter__(self):
        _ip(f"link add {self._name} type bridge")
        _ip(f"addr add {self._subnet}.1/24 dev {self._name}")
        _ip(f"link set {self._name} up")
        return self

    def __exit__(self, *_):
        for host in self._hosts:
            _ip(f"link delete {host}")
            _ip(f"netns delete {host}")
        _ip(f"link delete {self._name}")

    def add_host(self):
        """Returns the keywords that put a `Machine` on it."""
        host, address = f"{self._name}-{len(self._hosts)}", f"{self._subnet}.{len(self._hosts) + 2}"
        _ip(f"netns add {host}")
        _ip(f"link add {host} type veth peer name eth0 netns {host}")
        self._hosts.append(host)
        _ip(f"link set {host} master {self._name} up")
        for command in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            _ip(f"-n {host} {command}")
        return {"host": address, "prefix": ("ip", "netns", "exec", host)}

    def plug(self, machine, *, up):
        number = int(machine.host.rpartition(".")[2]) - 2
        _ip(f"link set {self._hosts[number]} {'up' if up else 'down'}")


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)
