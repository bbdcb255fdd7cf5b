"""A real Prometheus, with the shipped config, scraping a real gateway."""

import json
import re
import shutil
import threading
from pathlib import Path

import httpx
import pytest
import yaml
from structlog.testing import capture_logs

from infermux.sdk import Capabilities, Device, EngineFailed, Finish, GenerationStats, Usage
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from tests.assets import programs, run
from tests.deploy.support import DEPLOY, daemon
from tests.support import free_port, text_of

BOARD = json.loads((DEPLOY / "grafana/dashboards/infermux.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in BOARD["panels"]
    for target in panel.get("targets", ())
}
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
RULE_TESTS = Path(__file__).with_name("alerts.test.yml")


@pytest.fixture(scope="module")
def gateway():
    """One in which everything that has a metric has happened, and goes on happening."""
    finish = Finish(
        "stop", Usage(prompt=9, completion=2, cached=4), None, 0, GenerationStats("disk", 4, 3)
    )
    able = Capabilities(context=4096, salts_cache=True)
    engine = ScriptedEngine(["a", "b", finish], capabilities=able, device_kinds=("cuda",))
    broken = ScriptedEngine(name="broken", loading=[EngineFailed("No.")], device_kinds=("cuda",))
    card = Device(id="cuda:0", memory=2**33, used=0, utilization=0.5, temperature=60, power=100)
    keys = [{"name": "prometheus", "key": "scrape", "models": []}]
    config = {
        "server": {"api_keys": keys, "admin_keys": ["admin"]},
        "models": {"m": {"variants": [{"engine": "broken"}, {"engine": "scripted"}]}},
    }
    plugins = [engine, broken, ScriptedProbe(card)]
    with capture_logs(), run_gateway(config, plugins, installed=False) as gateway:
        gateway.http.headers["authorization"] = "Bearer admin"
        text_of(gateway.chat())
        done = threading.Event()

        def traffic():
            while not done.wait(0.2):
                for model in engine.loaded:
                    model.kill()
                wait_until(lambda: not engine.loaded)
                gateway.http.post("/admin/load", json={"model": "m", "variant": "scripted"})
                gateway.chat()
                gateway.chat(model="absent")

        thread = threading.Thread(target=traffic)
        thread.start()
        yield gateway
        done.set()
        thread.join()


@pytest.fixture(scope="module")
def prometheus(gateway, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    config = (DEPLOY / "prometheus/prometheus.yml").read_text()
    for shipped, here in {
        "15s": "1s",
        "infermux:8080": gateway.url.removeprefix("http://"),
        "/run/secrets/metrics_key": str(folder / "key"),
    }.items():
        assert shipped in config
        config = config.replace(shipped, here)
    (folder / "prometheus.yml").write_text(config)
    (folder / "key").write_text("scrape")
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    run(programs.prometheus() / "promtool", "check", "config", folder / "prometheus.yml")
    command = [programs.prometheus() / "prometheus", f"--config.file={folder}/prometheus.yml"]
    command += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"]
    client = httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False)
    with daemon(command, folder / "log", client, "/-/ready"):
        yield client


def values(prometheus, query):
    answer = prometheus.post("/api/v1/query", data={"query": query}).json()
    assert answer["status"] == "success", answer
    return [sample["value"][1] for sample in answer["data"]["result"]]


def as_grafana_sends_it(query):
    query = query.replace("$__rate_interval", "1m")
    for variable in BOARD["templating"]["list"]:
        query = query.replace(f"${variable['name']}", variable.get("allValue", ""))
    return query


def test_every_query_of_the_grafana_dashboard_has_data(prometheus):
    waiting = dict(QUERIES)

    def answered():
        for name, query in list(waiting.items()):
            if set(values(prometheus, as_grafana_sends_it(query))) - {"NaN"}:
                del waiting[name]
        return not waiting

    try:
        wait_until(answered, 120)
    finally:
        assert QUERIES and not waiting
    for variable in BOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found = prometheus.get(
            f"/api/v1/label/{label}/values", params={"match[]": as_grafana_sends_it(series)}
        )
        assert found.json()["data"]


def test_the_alerts_use_real_metrics_and_one_fires(prometheus):
    wait_until(lambda: values(prometheus, 'ALERTS{alertname="InfermuxEngineRestarting"}'), 120)
    for name in set(re.findall(r"infermux_\w+", " ".join(rule["expr"] for rule in RULES))):
        assert values(prometheus, name), name
    (group,) = prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert [rule["name"] for rule in group["rules"] if rule["health"] == "err"] == []


def test_promtool_passes_the_metrics(gateway):
    wait_until(lambda: gateway.metric("engine_restarts_total"))
    text = gateway.http.get("/metrics").text
    assert run(programs.prometheus() / "promtool", "check", "metrics", input=text) == ""


def test_promtool_passes_the_rules_and_each_has_a_test():
    assert "SUCCESS" in run(programs.prometheus() / "promtool", "test", "rules", RULE_TESTS)
    cases = [
        c for t in yaml.safe_load(RULE_TESTS.read_text())["tests"] for c in t["alert_rule_test"]
    ]
    for fires in (True, False):
        tested = {case["alertname"] for case in cases if bool(case.get("exp_alerts")) == fires}
        assert tested == {rule["alert"] for rule in RULES}
