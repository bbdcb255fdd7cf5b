"""Stored responses outlast the gateway, and the state database's faults cost only them."""

import contextlib
import sqlite3
import stat

import pytest

from infermux.system import OS
from infermux.testing import wait_until
from tests.api.support import RESPONSES, bearer, ok, post
from tests.api.test_stored_responses import KEYS, texts
from tests.support import config_file, error_of, scripted, serving


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    return tmp_path / "state/database/state.sqlite"


def said(gateway, text, key="one", after=None):
    return ok(post(gateway, RESPONSES, bearer(key), input=text, previous_response_id=after))["id"]


def is_stored(gateway, name, key="one"):
    return gateway.http.get(f"{RESPONSES}/{name}", headers=bearer(key)).is_success


def on_disk(database):
    return b"".join(file.read_bytes() for file in database.parent.iterdir())


@pytest.mark.slow
def test_a_conversation_goes_on_after_a_kill(tmp_path, database):
    with scripted(["Hi."]) as (far, engine):
        file = config_file(tmp_path, {"m": {"source": f"{far.url}/v1"}}, **KEYS)
        name = None
        for text in ("One.", "Two."):
            # Leaving the `with` block kills the gateway's process.
            with serving("--config", file) as (gateway, _):
                name = said(gateway, text, after=name)
    assert texts(engine.requests[-1]) == ["One.", "Hi.", "Two."]
    assert OS == "windows" or stat.S_IMODE(database.stat().st_mode) == 0o600


def test_a_key_evicts_only_its_own_least_recent_conversations():
    with scripted(["Hi."], config=KEYS | {"limits": {"stored_responses": "40KiB"}}) as (gateway, _):
        theirs, continued = said(gateway, "Theirs.", "two"), said(gateway, "First.")
        others = []
        for _ in range(8):
            others.append(said(gateway, "a" * 5000))
            continued = said(gateway, "More.", after=continued)
        assert [is_stored(gateway, name) for name in (others[0], others[-1])] == [False, True]
        assert is_stored(gateway, theirs, "two")
        items = gateway.http.get(
            f"{RESPONSES}/{continued}/input_items?order=asc", headers=bearer("one")
        )
        assert ok(items)["data"][0]["content"][0]["text"] == "First."
        large = post(gateway, RESPONSES, bearer("one"), input="a" * 50_000)
        assert (large.status_code, large.headers["x-infermux-left-out"]) == (200, "store")
        assert is_stored(gateway, continued)


def test_a_long_conversation_stores_each_turn_once(database):
    with scripted(["Hi."], config=KEYS) as (gateway, _):
        name = said(gateway, "The opening.")
        for _ in range(5):
            name = said(gateway, "More.", after=name)
    assert on_disk(database).count(b"The opening.") == 1


def test_deleting_leaves_nothing_on_disk_once_no_later_response_needs_it(database):
    with scripted(["Hi."], config=KEYS) as (gateway, engine):
        first = said(gateway, "The password is tulip.")
        second = said(gateway, "Two.", after=first)
        ok(gateway.http.delete(f"{RESPONSES}/{first}", headers=bearer("one")))
        assert not is_stored(gateway, first)
        ok(post(gateway, RESPONSES, bearer("one"), previous_response_id=second, store=False))
        assert texts(engine.requests[-1])[0] == "The password is tulip."
        ok(gateway.http.delete(f"{RESPONSES}/{second}", headers=bearer("one")))
        assert b"tulip" not in on_disk(database)


@pytest.mark.parametrize(("days", "is_kept"), [(29, True), (31, False)])
def test_a_response_is_kept_for_thirty_days(database, days, is_kept):
    with scripted(["Hi."], config=KEYS) as (gateway, _):
        name = said(gateway, "tulip")
        with contextlib.closing(sqlite3.connect(database)) as opened, opened:
            opened.execute("UPDATE responses SET created = created - ?", [days * 86_400])
        assert (is_stored(gateway, name), b"tulip" in on_disk(database)) == (is_kept, is_kept)


def later_version(database):
    with contextlib.closing(sqlite3.connect(database)) as opened:
        opened.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.write_bytes(b"junk" * 2000), "is damaged"),
        (later_version, "later release"),
    ],
)
def test_a_database_that_cannot_be_used_costs_no_reply(database, spoil, words):
    with scripted(["Hi."]) as (gateway, _):
        name = said(gateway, "One.")
        spoil(database)
        before = database.read_bytes()
        assert post(gateway, RESPONSES).headers["x-infermux-left-out"] == "store"
        stream = post(gateway, RESPONSES, stream=True).text
        assert ": x-infermux-left-out: store\n" in stream and "response.completed" in stream
        assert words in error_of(
            post(gateway, RESPONSES, previous_response_id=name), 400, "disk_error"
        )
        assert database.read_bytes() == before
        database.unlink()
        assert is_stored(gateway, said(gateway, "Again."))


def test_old_responses_are_deleted_with_no_request(database):
    with scripted(["Hi."]) as (gateway, _):
        said(gateway, "tulip")
    with contextlib.closing(sqlite3.connect(database)) as opened, opened:
        opened.execute("UPDATE responses SET created = 0")
    with scripted():
        wait_until(lambda: b"tulip" not in database.read_bytes())
