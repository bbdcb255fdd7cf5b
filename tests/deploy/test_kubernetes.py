"""The manifests, applied to a real API server. It has no node, so no pod runs."""

import ssl

import httpx
import pytest
import trustme
import yaml

from infermux.config.schema import Server
from tests.assets import programs, run
from tests.deploy.support import daemon
from tests.support import free_port, scripted

STRICT = {"fieldValidation": "Strict"}


@pytest.fixture(scope="module")
def manifests(deploy):
    built = run(programs.kubernetes() / "kustomize", "build", deploy)
    return {item["kind"]: item for item in yaml.safe_load_all(built)}


@pytest.fixture
def cluster(tmp_path):
    tools, authority, trust = programs.kubernetes(), trustme.CA(), ssl.create_default_context()
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    authority.configure_trust(trust)
    issued, key, certificate = authority.issue_cert("127.0.0.1"), tmp_path / "k", tmp_path / "c"
    issued.private_key_pem.write_to_path(key)
    issued.cert_chain_pems[0].write_to_path(certificate)
    (tmp_path / "tokens").write_text("token,tester,1,system:masters\n")
    etcd = [tools / "etcd", f"--data-dir={tmp_path}/etcd", f"--listen-client-urls={store}"]
    etcd += [f"--advertise-client-urls={store}", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    etcd += [f"--initial-advertise-peer-urls=http://127.0.0.1:{peer}"]
    etcd += [f"--initial-cluster=default=http://127.0.0.1:{peer}"]
    flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": tmp_path / "tokens",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.0.0.0/24",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    server = [tools / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
    headers = {"authorization": "Bearer token"}
    api = httpx.Client(
        base_url=f"https://127.0.0.1:{port}",
        verify=trust,
        headers=headers,
        timeout=60,
        trust_env=False,
    )
    with (
        daemon(
            etcd, tmp_path / "etcd.log", httpx.Client(base_url=store, trust_env=False), "/health"
        ),
        daemon(server, tmp_path / "server.log", api, "/readyz"),
    ):
        yield api


def collection(item):
    group = "api" if item["apiVersion"] == "v1" else "apis"
    scope = "" if item["kind"] == "Namespace" else f"/namespaces/{item['metadata']['namespace']}"
    return f"/{group}/{item['apiVersion']}{scope}/{item['kind'].lower()}s"


def test_they_are_accepted_under_the_restricted_pod_policy(manifests, cluster):
    for item in manifests.values():
        answer = cluster.post(collection(item), json=item, params=STRICT)
        assert (answer.status_code, answer.headers.get("warning")) == (201, None), answer.text

    # The policy really was in force.
    lax = yaml.safe_load(yaml.safe_dump(manifests["Deployment"]))
    lax["metadata"]["name"] = "lax"
    del lax["spec"]["template"]["spec"]["securityContext"]
    assert "PodSecurity" in cluster.post(collection(lax), json=lax).headers["warning"]


def test_the_probes_need_no_key_and_the_pod_can_drain(manifests):
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert pod["terminationGracePeriodSeconds"] > Server().drain_timeout
    assert container["envFrom"][0]["secretRef"]["name"] == manifests["Secret"]["metadata"]["name"]
    with scripted(config={"server": {"api_keys": ["key"]}}) as (gateway, _):
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert gateway.http.get(container[probe]["httpGet"]["path"]).status_code == 200
