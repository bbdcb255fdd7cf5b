"""Keys, browsers and TLS."""

import json
import ssl

import httpx
import pytest
import trustme
from websockets.exceptions import InvalidStatus

from infermux.api.http.sites import host_allowed
from infermux.config.load import parse_config
from infermux.core.errors import ConfigError, EngineFailed
from infermux.testing import ScriptedEngine, run_gateway
from tests.api.support import AUDIO, BODIES, CHAT, MESSAGES, RESPONSES, bearer, ok, post
from tests.api.test_upstream import socket_at
from tests.support import EVERYTHING, config_file, echo_server, error_of, scripted, serving, text_of

ADMIN = ("/admin/ps", "/admin/cache-misses", "//admin//ps/", "/%61dmin/ps", "/admin/made-up")


@pytest.fixture(scope="module")
def keyed():
    keys = [
        "plain",
        {"name": "narrow", "key": "few", "models": ["sm*"]},
        {"name": "slow", "key": "twice", "requests_per_minute": 2},
    ]
    config = {
        "server": {"api_keys": keys, "admin_keys": ["root"], "default_model": "big"},
        "models": {n: {"engine": "scripted", "aliases": [f"{n}-too"]} for n in ("big", "small")},
    }
    with run_gateway(config, [ScriptedEngine(["Hi"], capabilities=EVERYTHING)]) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def keyless():
    server = {"allowed_hosts": ["*.Box.test:80"], "allowed_origins": ["https://App.test:443/"]}
    with scripted(["Hi"], config={"server": server}) as (gateway, _):
        yield gateway


def get(gateway, path, headers=None):
    return gateway.http.get(gateway.url + path, headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        bearer("plain"),
        bearer("root"),
        {"authorization": "bearer  plain"},
        {"x-api-key": "plain"},
        {"x-api-key": "plain", **bearer("a placeholder")},
        {"host": "elsewhere.test", "origin": "https://elsewhere.test", **bearer("plain")},
    ],
)
def test_a_key_is_taken_from_either_header(keyed, headers):
    assert text_of(post(keyed, headers=headers)) == "Hi"


@pytest.mark.parametrize("path", [*BODIES, AUDIO, "/admin/load", "/made-up"])
def test_every_route_refuses_a_wrong_key_without_quoting_it(keyed, path):
    wrong = [{}, bearer("plain2"), {"x-api-key": b"plai\xff"}, {"authorization": "Basic plain"}]
    for headers in wrong:
        response = keyed.http.post(path, json=BODIES.get(path, {}), headers=headers)
        assert "plai" not in error_of(response, 401, "invalid_api_key")
        assert response.headers["www-authenticate"] == "Bearer"
        assert response.headers["x-request-id"]
        assert (response.json().get("type") == "error") == path.startswith(MESSAGES)


@pytest.mark.parametrize(
    ("path", "statuses"),
    [
        *((path, [200, 200, 200]) for path in ("/health", "/ready")),
        *((path, [401, 200, 200]) for path in ("/metrics", "/v1/models", "/schema")),
        *((path, [401, 403, 200]) for path in ADMIN[:-1]),
        (ADMIN[-1], [401, 403, 404]),
    ],
)
def test_what_no_key_a_key_and_an_admin_key_may_read(keyed, path, statuses):
    callers = ({}, bearer("plain"), bearer("root"))
    assert [get(keyed, path, headers).status_code for headers in callers] == statuses


@pytest.mark.parametrize(
    ("server", "statuses"),
    [
        ({"api_keys": ["k"], "public_metrics": True}, [401, 200, 401]),
        ({"api_keys": ["k"], "allow_anonymous": True}, [200, 401, 401]),
        ({"admin_keys": ["k"]}, [401, 401, 401]),
        ({}, [200, 200, 200]),
    ],
)
def test_what_each_setting_opens(server, statuses):
    with scripted(config={"server": server}) as (gateway, _):
        paths = ("/v1/models", "/metrics", "/admin/ps")
        assert [get(gateway, path).status_code for path in paths] == statuses


@pytest.mark.parametrize(
    "route",
    [
        *(f"POST /api/{name}" for name in ("pull", "create", "copy", "models/unload/big")),
        *("DELETE /api/delete", "GET /running", "GET /unload"),
    ],
)
def test_other_programs_routes_that_affect_everyone_take_an_admin_key(keyed, route):
    response = keyed.http.request(*route.split(), headers=bearer("plain"))
    assert response.status_code == 403
    assert "takes an admin key" in response.text


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        (RESPONSES, {}, 401),
        (RESPONSES, bearer("plain2"), 401),
        (f"{RESPONSES}/other", bearer("plain"), 404),
    ],
)
def test_a_websocket_is_refused_with_a_status(keyed, path, headers, status):
    with pytest.raises(InvalidStatus, match=str(status)), socket_at(keyed, path, headers):
        pass


@pytest.mark.parametrize("path", ["/upstream", "/upstreams/big/", "//upstream/big/"])
def test_a_path_that_only_resembles_upstream_is_no_route(keyed, path):
    assert path in error_of(get(keyed, path, bearer("root")), 404, "route_not_found")


@pytest.mark.parametrize("path", [CHAT, "/v1/audio/voices?model=m", "/upstream/server/"])
def test_only_an_admin_is_told_what_an_error_says_of_the_machine(path):
    engine = ScriptedEngine(loading=[EngineFailed("hunter2 failed.")], capabilities=EVERYTHING)
    server = echo_server() | {"open_upstream": True, "options": {"command": ["hunter2"]}}
    config = {
        "server": {"api_keys": ["plain"], "admin_keys": ["root"], "default_model": "m"},
        "models": {"m": {"engine": "scripted"}, "server": server},
    }
    with run_gateway(config, [engine]) as gateway:
        for key in ("root", "plain"):
            send = post if path == CHAT else get
            response = send(gateway, path, bearer(key))
            assert response.is_error
            assert ("hunter2" in response.text) == (key == "root")


@pytest.mark.parametrize("path", BODIES)
def test_a_key_is_held_to_its_models(keyed, path):
    assert post(keyed, path, bearer("few"), model="SMALL-too").status_code == 200
    for name in ("big", "big-too", "no-such", None):
        assert "This key may not use" in error_of(
            post(keyed, path, bearer("few"), model=name), 403, "forbidden"
        )


def test_a_key_sees_only_its_models(keyed):
    assert [card["id"] for card in ok(get(keyed, "/v1/models", bearer("few")))["data"]] == ["small"]
    assert "big" not in error_of(get(keyed, "/v1/models/bi", bearer("few")), 403, "forbidden")
    error_of(get(keyed, "/v1/models/big", bearer("few")), 403, "forbidden")


def test_a_rate_limit_belongs_to_one_key(keyed):
    replies = [post(keyed, headers=bearer("twice")) for _ in range(5)]
    assert [reply.status_code for reply in replies[:2]] == [200, 200]
    assert "requests_per_minute" in error_of(replies[-1], 429, "rate_limited")
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 30
    assert ok(get(keyed, "/v1/models", bearer("twice")))
    assert ok(post(keyed, headers=bearer("plain")))


@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"host": "rebound.test"}, "server.allowed_hosts"),
        ({"host": "rebound.test", "origin": "http://rebound.test"}, "server.allowed_hosts"),
        ({"host": "localhost.rebound.test"}, "server.allowed_hosts"),
        ({"host": "[broken"}, "server.allowed_hosts"),
        ({"origin": "https://page.test"}, "server.allowed_origins"),
        ({"origin": "https://app.test.page.test"}, "server.allowed_origins"),
        ({"origin": "http://localhost:1"}, "server.allowed_origins"),
        ({"origin": "null"}, "server.allowed_origins"),
    ],
)
def test_a_foreign_page_cannot_drive_a_keyless_server(keyless, headers, setting):
    for response in (post(keyless, headers=headers), get(keyless, "/v1/models", headers)):
        assert setting in error_of(response, 403, "forbidden")
        assert "access-control-allow-origin" not in response.headers
    error_of(get(keyless, "/admin/ps", headers), 403, "forbidden")


@pytest.mark.parametrize(
    "headers", [{"sec-fetch-site": "cross-site"}, {"referer": "https://page.test/a"}]
)
def test_a_foreign_pages_image_cannot_unload_the_models(keyless, headers):
    error_of(get(keyless, "/unload", headers), 403, "forbidden")
    assert get(keyless, "/unload").text == "OK"


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST.", "[::1]:8080", "a.box.test"])
def test_known_hosts_and_their_own_pages_get_in(keyless, host):
    assert ok(post(keyless, headers={"host": host, "origin": f"http://{host}"}))


def test_any_address_is_a_safe_host():
    server = parse_config({}).server
    assert host_allowed("192.0.2.7", server)
    assert not host_allowed("192.0.2.7.rebound.test", server)


@pytest.mark.parametrize(
    "headers",
    [{"x-forwarded-for": "192.0.2.7"}, {"host": "a.box.test"}, {"origin": "https://app.test"}],
)
def test_keyless_admin_is_for_local_programs_only(keyless, headers):
    assert ok(post(keyless, headers=headers))
    for path in ADMIN:
        response = get(keyless, path, headers)
        assert "server.admin_keys" in error_of(response, 403, "forbidden")
        assert "access-control-allow-origin" not in response.headers


def test_cors_is_for_listed_origins():
    server = {"api_keys": ["k"], "allowed_origins": ["https://app.test"]}
    page = {"origin": "https://app.test"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    with scripted(config={"server": server}) as (gateway, _):
        preflight = gateway.http.options(CHAT, headers=page | asking)
        replies = [post(gateway, headers=page | key, stream=True) for key in ({}, bearer("k"))]
        other = gateway.http.options(CHAT, headers={"origin": "https://page.test"} | asking)
    assert [reply.status_code for reply in (preflight, *replies)] == [204, 401, 200]
    assert preflight.headers["access-control-allow-headers"] == "x-a"
    for reply in (preflight, *replies):
        assert reply.headers["access-control-allow-origin"] == "https://app.test"
        assert "x-request-id" in reply.headers["access-control-expose-headers"]
    assert "access-control-allow-origin" not in other.headers


def test_tls(tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    issued, cert, key = authority.issue_cert("127.0.0.1"), tmp_path / "c.pem", tmp_path / "k.pem"
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    config = {"server": {"tls_cert": str(cert), "tls_key": str(key)}}
    with (
        scripted(["Hi"], config=config) as (gateway, _),
        httpx.Client(verify=trust, trust_env=False) as http,
    ):
        assert gateway.url.startswith("https://")
        with pytest.raises(httpx.TransportError):
            http.get(gateway.url.replace("https", "http") + "/health")
        assert text_of(http.post(gateway.url + CHAT, json=BODIES[CHAT])) == "Hi"
    authority.issue_cert("127.0.0.1").private_key_pem.write_to_path(key)
    with pytest.raises(ConfigError, match=r"server\.tls_cert"), scripted(config=config):
        pass


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "box.test", "localhost.test"])
def test_a_config_cannot_go_beyond_loopback_without_a_key(host):
    with pytest.raises(ConfigError, match=r"server\.api_keys.*server\.allow_anonymous"):
        parse_config({"server": {"host": host}})
    for more in ({"api_keys": ["k"]}, {"admin_keys": "k"}, {"allow_anonymous": True}):
        assert parse_config({"server": {"host": host, **more}}).server.host == host


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "[::1]", "LocalHost", "::ffff:127.0.0.1"])
def test_loopback_needs_no_key(host):
    assert not parse_config({"server": {"host": host}}).server.api_keys


@pytest.mark.parametrize(
    ("server", "says"),
    [
        ({"api_keys": ["hunter2 x"]}, "no spaces"),
        ({"api_keys": [""]}, "no spaces"),
        ({"api_keys": ["hunter2"], "admin_keys": ["hunter2"]}, "api_keys[0] has this key"),
        ({"api_keys": [{"key": "hunter2", "model": "m"}]}, "models"),
        ({"api_keys": [{"key": ["hunter2"]}]}, "api_keys[0]"),
        ({"tls_key": "k.pem"}, "tls_cert"),
        ({"allowed_hosts": ["http://box.test"]}, "allowed_hosts"),
        ({"allowed_origins": ["app.test"]}, "allowed_origins"),
    ],
)
def test_mistakes_in_the_config_quote_no_key(server, says):
    with pytest.raises(ConfigError) as caught:
        parse_config({"server": server})
    assert says in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_the_log_has_no_key_or_prompt_but_names_hosted_tools(tmp_path):
    said = [{"role": "user", "content": "hunter2-prompt"}]
    keys, log = [{"name": "ada", "key": "hunter2-front"}], tmp_path / "log"
    behind = {"server": {"api_keys": ["hunter2-back"]}}
    with scripted(["hunter2-reply"], config=behind) as (back, _), log.open("w") as stderr:
        remote = {"engine": "remote", "source": f"{back.url}/v1"}
        models = {
            name: remote | {"options": {"model": "m", "api_key": key}}
            for name, key in (("good", "hunter2-back"), ("bad", "hunter2-stale"))
        }
        config = config_file(tmp_path, models, server={"api_keys": keys})
        with serving("--config", config, stderr=stderr) as (gateway, _):
            refused = [post(gateway, headers=bearer("hunter2-guess"), messages=said)]
            gateway.http.headers.update(bearer("hunter2-front"))
            assert ok(post(gateway, model="good", messages=said))
            hosted = [{"type": "web_search"}]
            assert ok(post(gateway, RESPONSES, model="good", input=said, tools=hosted))
            hosted = [{"type": "web_fetch_20250910", "name": "web_fetch"}]
            assert ok(post(gateway, MESSAGES, model="good", messages=said, tools=hosted))
            refused.append(post(gateway, model="bad", messages=said))
            refused.append(post(gateway, model="good", messages=said, n="x"))
            shown = [get(gateway, path).text for path in ("/metrics", "/v1/models")]
    assert [response.status_code for response in refused] == [401, 400, 400]
    assert "hunter2" not in "".join([log.read_text(), *shown, *(r.text for r in refused)])
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    noted = [(line["key"], line["left_out"]) for line in lines if "left_out" in line]
    assert noted == [("ada", ["web_search"]), ("ada", ["web_fetch_20250910"])]
