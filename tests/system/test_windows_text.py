"""Windows' rules for paths and arguments, and what a config or a probe makes of Windows."""

from pathlib import Path, PureWindowsPath

import pytest

from infermux.config.load import load_config
from infermux.core.availability import unavailable
from infermux.core.errors import ConfigError
from infermux.system.windows_text import batch_call, local_path
from infermux.weights.sources.source import parse_source
from infermux_plugins.devices.vulkan import Adapter, unclaimed_devices
from infermux_plugins.vllm import VllmEngine


@pytest.mark.parametrize("path", ["/C:/Photos/été 1.png", "/c:/PHOTOS/a.png", "/C:\\photos\\a"])
def test_a_path_is_in_its_folder_whatever_its_case(path):
    assert local_path(path).is_relative_to(PureWindowsPath("C:/Photos"))


@pytest.mark.parametrize(
    ("said", "paths"),
    [
        ("drive", ["//host/share/a", "/\\host\\share", "//?/C:/a", "//./pipe/a", "/a", "/C:a"]),
        ("stream", ["/C:/a.png:secret", "/C:/a::$DATA", "/C:/a:$I30:$INDEX_ALLOCATION/b", "/C:/*"]),
        ("device", ["/C:/a/NUL", "/C:/a/con.png", "/C:/COM1/a", "/C:/lpt¹ .txt", "/C:/CONIN$"]),
        ("dot or a space", ["/C:/a.png.", "/C:/a /b", "/C:/a/.. /b", "/C:/a/.../b"]),
    ],
)
def test_what_is_not_a_plain_local_file_is_refused(said, paths):
    for path in paths:
        with pytest.raises(ValueError, match=said):
            local_path(path)


def test_no_argument_of_a_batch_file_can_close_its_quotes():
    line = batch_call(["a.cmd", '" & calc', "5%", "", "C:\\dir\\"])
    assert line == r'/d /v:off /s /c ""a.cmd" """ & calc" "5%" "" "C:\dir\\""'
    for word in ("one\ntwo", "%PATH%"):
        with pytest.raises(ValueError, match="line break, or two percent"):
            batch_call(["a.cmd", word])


@pytest.mark.parametrize("source", ["C:/models/a.gguf", "C:\\models\\a", "D:models/Q4_K_M"])
def test_a_drive_is_not_a_tag(source):
    assert isinstance(parse_source(source, Path.cwd()), Path)


@pytest.mark.parametrize("key", ["source", "projector", "python", "adapter", "draft"])
@pytest.mark.parametrize("path", [r"C:\Users\me\a.gguf", r"D:\models\a", r"C:\new\tiny.gguf"])
def test_an_unescaped_backslash_is_shown_its_fix(tmp_path, key, path):
    (file := tmp_path / "a.toml").write_text(f'[models.m]\n{key} = "{path}"\n')
    with pytest.raises(ConfigError) as raised:
        load_config(file)
    assert f"'single quotes': '{path}'." in str(raised.value)


def test_on_windows_vulkan_shows_only_the_cards_that_no_other_probe_does():
    makers = {"NVIDIA": 0x10DE, "AMD": 0x1002, "Intel": 0x8086}
    cards = [Adapter(name, maker, 2, 2**34, "0000:03:00.0") for name, maker in makers.items()]
    assert [(d.name, d.memory) for d in unclaimed_devices(cards, None, windows=True)] == [
        ("AMD", 2**34)
    ]


def test_an_engine_that_a_system_lacks_says_so(monkeypatch):
    monkeypatch.setattr("infermux.core.availability.OS", "windows")
    assert "no Windows build" in unavailable(VllmEngine())
