"""The gateway under test: `infermux serve`, in a process and a folder of its own."""

import asyncio
import contextlib
import os
from urllib.parse import urlsplit

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.assets import ROOT
from tests.support import config_file, serving

# Clients that may leave have a key of their own, so that the others' counts must match exactly.
STAYS, LEAVES, ADMIN = "stays", "leaves", "admin"
PATIENCE = 300


def echo_environment(folder):
    """The variables for a gateway that has its home in this folder, and the echo engine."""
    (package := folder / "site/soak-0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: soak\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[infermux]\necho = benchmarks.soak.engine\n")
    paths = [folder / "site", ROOT, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "INFERMUX_HOME": str(folder / "home"),
    }


class Subject:
    def __init__(self, scenario, folder):
        self.scenario = scenario
        self.folder = folder
        self.log = folder / "gateway.log"
        self.temporary = folder / "tmp"
        # Every descendant that was ever seen, since one that leaks is no longer a descendant.
        self.descendants = set()
        # It goes up as each flood of connections begins and ends.
        self.floods = 0
        self._edition = 0
        self._secrets = {name: os.urandom(16).hex() for name in (STAYS, LEAVES, ADMIN)}
        self._environment = echo_environment(folder) | {"TMPDIR": str(self.temporary)}

    @contextlib.contextmanager
    def running(self):
        self.temporary.mkdir()
        self.write_config()
        arguments = "--config", self.folder / "config.toml"
        with (
            self.log.open("wb") as log,
            serving(*arguments, env=self._environment, stderr=log) as (gateway, self.popen),
        ):
            self.port, self.process = urlsplit(gateway.url).port, psutil.Process(self.popen.pid)
            self.admin = httpx.AsyncClient(
                base_url=gateway.url,
                headers={"authorization": f"Bearer {self.key(ADMIN)}"},
                limits=httpx.Limits(max_keepalive_connections=0),
                timeout=PATIENCE,
                trust_env=False,
            )
            yield

    def key(self, name):
        return self._secrets[name]

    def write_config(self, **more):
        """Replace the config with its next edition."""
        tables = self.scenario.config(self._edition, self._environment)
        self._edition += 1
        keys = [
            {"name": name, "key": key, "priority": "high"} for name, key in self._secrets.items()
        ]
        tables["server"] |= {"api_keys": keys[:2], "admin_keys": keys[2:]}
        # Small enough to fill in the first round, so that filling it doesn't look like a leak.
        tables["limits"] = tables.get("limits", {}) | {"stored_responses": "64KiB"}
        (draft := self.folder / "draft").mkdir(exist_ok=True)
        config_file(draft, **tables, **more).replace(self.folder / "config.toml")

    def children(self):
        found = self.process.children(recursive=True)
        self.descendants.update(found)
        return found

    def flooded_since(self, floods):
        return floods % 2 or floods != self.floods

    async def ask(self, method, path, **options):
        """As the admin, who tries again if a flood has had the connection refused."""
        while True:
            floods = self.floods
            try:
                response = await self.admin.request(method, path, **options)
                if response.status_code != 429 or not self.flooded_since(floods):
                    return response
            except httpx.TransportError:
                if not self.flooded_since(floods):
                    raise
            await asyncio.sleep(0.05)

    async def get(self, path):
        return (await self.ask("GET", path)).raise_for_status().json()

    async def post(self, path, **body):
        return await self.ask("POST", path, json=body)

    async def scrape(self):
        """A function that sums the samples of `infermux_NAME` that have the given labels."""
        text = (await self.ask("GET", "/metrics")).raise_for_status().text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

        def total(name, **labels):
            named = (sample for sample in samples if sample.name == f"infermux_{name}")
            return round(sum(s.value for s in named if labels.items() <= s.labels.items()))

        return total
