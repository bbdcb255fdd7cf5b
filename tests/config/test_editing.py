"""No edit of a config loses another, and each leaves a file that a person would have written."""

import itertools
import subprocess
import sys

import pytest
import tomli
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from infermux.cli import cli
from infermux.config import saving
from infermux.config.editing import ConfigEdit
from infermux.core.errors import ConfigError
from infermux.testing import ScriptedEngine, run_gateway
from tests.api.support import ok
from tests.support import free_port, instances

SERVER = "http://127.0.0.1:9/v1"
WITH_A_PRESET = """version = 1

# The large one.
[models.base]
source = "org/a"  # 16 GiB
aliases = ["b"]
system = '''
[Be kind.]
'''

[models.base.options]
x = 1

# A pirate.
[models.pirate]
from = "base"
defaults = { temperature = 1 }

# The small one.
[models.other]
source = "org/c"
"""
TAKEN_OVER = """version = 1

# The large one.

# A pirate.
[models.pirate]
source = "org/a"  # 16 GiB
system = '''
[Be kind.]
'''
defaults = {temperature = 1}

[models.pirate.options]
x = 1

# The small one.
[models.other]
source = "org/c"
"""


def test_a_preset_takes_over_the_lines_of_its_removed_model():
    (edit := ConfigEdit(WITH_A_PRESET)).remove("base")
    assert edit.text == TAKEN_OVER


def test_a_replaced_key_stays_above_the_next_tables_comment():
    (edit := ConfigEdit(WITH_A_PRESET)).derive("pirate", "pirate", {"system": "Arr."})
    assert edit.text == WITH_A_PRESET.replace("= 1 }\n", '= 1 }\nsystem = "Arr."\n')


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    file = tmp_path_factory.mktemp("edited") / "config.toml"
    file.write_text(f'[server]\nport = {free_port()}\n\n[models.m]\nsource = "{SERVER}"\n')
    with run_gateway(file) as gateway:
        yield gateway, file, file.read_text()


ACTORS = st.sampled_from(["hand", "add", "rm", "copy", "create", "delete"])


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.tuples(ACTORS, st.integers(0, 3)), min_size=2, max_size=6))
def test_hand_edits_commands_and_api_edits_lose_none_of_each_other(served, steps):
    """Each step has so many hand edits saved between its reading of the file and its writing."""
    gateway, file, first = served
    file.write_text(first)
    names, expected, comments = (f"n{n}" for n in itertools.count()), {"m"}, set()
    check, interruptions = saving.parse_config, []

    def by_hand():
        expected.add(name := next(names))
        comments.add(comment := f"# About {name}.")
        file.write_text(f'{file.read_text()}\n{comment}\n[models.{name}]\nfrom = "m"\n')

    def checked_while_saved_by_hand(*arguments):
        if interruptions:
            interruptions.pop()()
        return check(*arguments)

    def command(*words):
        assert CliRunner().invoke(cli, [*words, "--config", str(file)]).exit_code == 0

    def call(method, path, **body):
        gateway.http.request(method, path, json=body).raise_for_status()

    adding = {
        "add": lambda name: command("add", SERVER, "--name", name),
        "copy": lambda name: call("POST", "/api/copy", source="m", destination=name),
        "create": lambda name: call("POST", "/api/create", model=name, **{"from": "m"}),
    }
    removing = {
        "rm": lambda name: command("rm", name, "--keep-weights"),
        "delete": lambda name: call("DELETE", "/api/delete", model=name),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "parse_config", checked_while_saved_by_hand)
        for actor, count in steps:
            interruptions[:] = [by_hand] * count
            if actor in adding:
                expected.add(name := next(names))
                adding[actor](name)
            elif actor in removing and (name := max(expected)) != "m":
                expected.remove(name)
                removing[actor](name)
            else:
                by_hand()
            assert set(tomli.loads(file.read_text())["models"]) == expected
            assert comments <= set(file.read_text().splitlines())


def test_an_edit_gives_up_on_a_file_that_keeps_changing(tmp_path):
    def check(_):
        file.write_text(f"{file.read_text()}# More.\n")

    (file := tmp_path / "config.toml").write_text("")
    with pytest.raises(ConfigError, match="changed each time"):
        saving.edit_config(file, {}, check, lambda edit: edit.add("m", {"source": SERVER}))
    assert set(file.read_text().splitlines()) == {"# More."}


@pytest.mark.slow
def test_commands_with_different_homes_take_turns(tmp_path, monkeypatch):
    def add_from_another_home(_):
        monkeypatch.setenv("INFERMUX_HOME", str(tmp_path / "other"))
        command = "-m", "infermux", "add", SERVER, "--name", "second", "--config", file
        others.append(subprocess.Popen([sys.executable, *command]))

    (file := tmp_path / "config.toml").write_text(f"[server]\nport = {free_port()}\n")
    others = []
    saving.edit_config(
        file, {}, add_from_another_home, lambda e: e.add("first", {"source": SERVER})
    )
    assert [other.wait() for other in others] == [0]
    assert list(tomli.loads(file.read_text())["models"]) == ["first", "second"]


@pytest.mark.parametrize("original", ["m", "preset"])
def test_a_copy_shares_its_loaded_weights_and_stays_as_it_was(tmp_path, original):
    def asked():
        ok(gateway.chat(model="copy"))
        request = engine.requests[-1]
        return request.messages[0].parts[0].text, request.sampling.temperature, request.max_tokens

    file, engine = tmp_path / "config.toml", ScriptedEngine()
    model = '[models.m]\nengine = "scripted"\nsystem = "Old."\ndefaults = { temperature = 0.5 }\n'
    file.write_text(f'{model}\n[models.preset]\nfrom = "m"\n')
    with run_gateway(file, [engine]) as gateway:
        gateway.http.post("/api/copy", json={"source": original, "destination": "copy"})
        assert (asked(), list(instances(gateway))) == (("Old.", 0.5, None), ["m"])
        change = {"model": original, "from": original, "system": "New.", "stream": False}
        ok(gateway.http.post("/api/create", json=change | {"parameters": {"num_predict": 3}}))
        assert asked() == ("Old.", 0.5, None)
        file.write_text(file.read_text().replace("[models.m]\n", "[models.m]\ncontext = 64\n"))
        ok(gateway.http.post("/admin/reload"))
        assert (asked(), instances(gateway)["copy"]["context"]) == (("Old.", 0.5, None), 4096)
