import math
from pathlib import Path

import pytest
import tomli

from infermux.catalog.catalog import Catalog
from infermux.config.load import find_config, load_config, load_server
from infermux.core.errors import ConfigError
from infermux.registry import Plugins
from infermux.sdk import Duration, Size, Tokens
from tests.assets import ROOT

CLEAN = """\
# Café settings
[limits]
body = "8GB"

[models.m]
source = "org/name"
context = 32768
aliases = ["a"]
chat_template = '''{{ a }}

b'''
"""


def load(tmp_path, content):
    path = tmp_path / "my.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    config = load_config(path)
    Catalog(config, Plugins())
    return config


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("8GB", " 8 gb"),
        CLEAN.replace("32768", '"32k"'),
        CLEAN.replace("32768", '"32,768"'),
        CLEAN.replace('["a"]', '"a"'),
        CLEAN.replace("org/name", " org/name "),
        "version = 1\n" + CLEAN,
    ],
    ids=range(13),
)
def test_reads_the_same_however_it_was_saved(tmp_path, saved):
    config = load(tmp_path, saved)
    assert config == load(tmp_path, CLEAN)
    assert config.limits.body == 8_000_000_000


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Size, "1.5 GiB", 1.5 * 2**30),
        (Size, "512m", 2**29),
        (Size, 1000, 1000),
        (Duration, "1h 30m", 5400),
        (Duration, "10 Minutes", 600),
        (Duration, "250ms", 0.25),
        (Duration, "never", math.inf),
        (Tokens, "8K", 8192),
    ],
)
def test_units(kind, text, value):
    assert kind.parse(text) == value


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1,5 GB", "1,500 GB", "8 GB 2", True, math.nan])
def test_sizes_are_not_guessed(text):
    with pytest.raises(ValueError, match="8GiB"):
        Size.parse(text)


M = '[models.m]\nsource = "org/name"\n'


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (M + "contxt = 1", "models.m.contxt: unknown key. Did you mean 'context'?"),
        ("[sever]", "sever: unknown key. Did you mean 'server'?"),
        ("server.port = 99999", "server.port: expected a whole number <= 65535"),
        ('server.port = "http"', "server.port: expected a whole number, got a string"),
        ('limits.body = "big"', "limits.body: 'big' is not a size such as \"8GiB\""),
        ('server.default_model = "n"\n' + M, "server.default_model: no model is named 'n'"),
        ('models.m = "org/name"', "models.m: this must be a table"),
        ('[models.qwen2.5]\nsource = "a/b"', 'needs quotes: [models."qwen2.5"]'),
        ("[models.m]", "models.m.source: this key is required"),
        (M + 'engine = "openvimo"', "models.m.engine: no engine is named 'openvimo'. Did you"),
        (M + 'engine = "remote"', "models.m.source: the remote engine cannot use this source"),
        (M + "options.kv_typ = 1", "models.m.options.kv_typ: unknown key. Did you mean 'kv_type'"),
        (M + 'options.kv_type = "q3"', "options.kv_type: unknown value 'q3'. Choose from: f16"),
        (M + "defaults.temperature = -1", "models.m.defaults.temperature: expected a number >="),
        (M + 'chat_template = "t.jinja"', "models.m.chat_template: "),
        (M + "[[models.m.variants]]\n[[models.m.variants]]\nslots = 0", "variants[1].slots"),
        (M + '[models.M]\nsource = "a/b"', "models.M: 'M' also names 'm'"),
        ('[models.m]\nsource = "http://me:hunter2@host/v1"', "options.api_key"),
        ('[models.m]\nsource = "${NOT_SET}"', "models.m.source: the environment variable NOT_SET"),
        ("limits.body = 8GB", "line 1, column 16"),
        ("server.host = “a”", "curly quotes"),
        (r'server.host = "C:\models"', "single quotes"),
        ("\n# caf\xe9".encode("latin-1"), "line 2 is not UTF-8"),
        (b"\xef\xbb\xbf\n#\xe9", "line 2 is not UTF-8"),
        ('models.m.source = "http://999.1.1.1/v1"', "not a plain http"),
        (
            M + 'engine = "openvino"\ndevices = ["cdua"]',
            "models.m.devices: the openvino engine does not run",
        ),
        ("devices.cuda.enabled = false", 'Write [devices."cuda:0"]'),
        ('devices."npu:0".assume_present = true', 'devices."npu:0".memory: an assumed device'),
        ('models.m = { source = "http://a/v1", memory = "1G" }', "remote engine runs elsewhere"),
        ("version = 2", "Upgrade infermux"),
    ],
    ids=lambda value: repr(value)[-25:],
)
def test_errors_name_the_file_the_key_and_the_remedy(tmp_path, content, says):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, content)
    message = str(raised.value)
    assert message.startswith(f"{tmp_path / 'my.toml'}: ")
    assert says in message
    assert raised.value.remedy
    assert "hunter2" not in message


def test_a_client_command_names_the_config_that_it_cannot_decode(tmp_path):
    (path := tmp_path / "my.toml").write_bytes(CLEAN.encode("latin-1"))
    with pytest.raises(ConfigError, match=r"my\.toml: line 1 is not UTF-8"):
        load_server(path)


def test_variables_templates_and_shared_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("PORT", "9000")
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    config = load(
        tmp_path,
        """
        server = { port = "${PORT}", host = "${NOT_SET:-localhost}" }
        [models.m]
        source = "$${literal}"
        chat_template = "t.jinja"
        defaults = { top_k = 3, top_p = 0.5 }
        variants = [{ engine = "openvino", defaults.top_k = 9 }, { engine = "openvino" }]
        """,
    )
    first, second = config.models["m"].variants.values()
    assert (config.server.port, config.server.host) == (9000, "localhost")
    assert (first.source, first.chat_template) == ("${literal}", "{{ messages }}")
    assert (first.name, second.name) == ("openvino", "openvino-2")
    assert (first.defaults.top_k, first.defaults.top_p, second.defaults.top_k) == (9, 0.5, 3)


def test_lookup_order_skips_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CONFIG_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "xdg"))
    Path("config.toml").touch()
    assert find_config(None) is None
    users = tmp_path / "xdg/infermux/config.toml"
    users.parent.mkdir(parents=True)
    users.touch()
    assert find_config(None) == users
    monkeypatch.setenv("INFERMUX_CONFIG", "env.toml")
    assert (find_config(None), find_config("flag.toml")) == (Path("env.toml"), Path("flag.toml"))


def test_the_built_in_config_offers_the_starter_and_the_recommended_model():
    assert list(Catalog(load_config(None), Plugins()).models) == ["smol", "gemma-4-e2b"]
    built_in = (ROOT / "gateway/infermux/config/default.toml").read_text()
    assert tomli.loads(built_in) == tomli.loads((ROOT / "config.toml").read_text())
