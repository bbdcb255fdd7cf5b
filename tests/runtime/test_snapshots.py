"""The store of saved state, with made-up states."""

import stat

import pytest

from infermux.runtime.snapshots.sealed import sealing_key
from infermux.sdk import SnapshotBudget, Snapshots, Weights, tagged
from infermux.sdk.unstable import UNSTORED_SALT
from infermux.system import OS

SIZE = 1000
ROOMY = SnapshotBudget(10 * SIZE, 100 * SIZE)


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    (path := tmp_path / "m.gguf").write_bytes(b"weights")
    return Weights(format="gguf", path=path, files=(path,))


def on_disk(weights):
    return sorted(weights.path.parent.glob("cache/snapshots/v1/*"))


def save(shelf, number, length=100, least=0):
    def fill(buffer):
        buffer[:] = bytes([number]) * SIZE

    shelf.save([number, -(2**56), *range(length - 2)], least, SIZE, fill)


def held(shelf):
    """Where each state that can be read is, by its number."""
    found = {s.tokens[0]: read for s in shelf.all()[::-1] if (read := shelf.read(s))}
    assert all(state == bytes([number]) * SIZE for number, (state, _) in found.items())
    return {number: where for number, (_, where) in found.items()}


def test_states_go_to_memory_then_to_disk_within_the_budgets(weights):
    budget = SnapshotBudget(2 * SIZE, 4 * SIZE)
    shelf = Snapshots().for_model(weights, "", budget)
    for number in range(6):
        save(shelf, number)
    assert held(shelf) == {2: "disk", 3: "disk", 4: "memory", 5: "memory"}
    shelf.flush()
    assert held(Snapshots().for_model(weights, "", budget)) == {4: "disk", 5: "disk"}
    assert sum(file.stat().st_size for file in on_disk(weights)) <= budget.disk
    modes = {
        stat.S_IMODE(p.stat().st_mode) for p in (*on_disk(weights), on_disk(weights)[0].parent)
    }
    assert modes == {0o600, 0o700} or OS == "windows"


@pytest.mark.parametrize(
    ("budget", "expected"),
    [((0, 0), {}), ((SIZE, 0), {1: "memory"}), ((10, 2 * SIZE), {1: "disk"}), ((10, 10), {})],
)
def test_each_tier_can_be_too_small_or_off(weights, budget, expected):
    shelf = Snapshots().for_model(weights, "", SnapshotBudget(*budget))
    save(shelf, 1)
    shelf.flush()
    assert held(shelf) == expected
    assert len(on_disk(weights)) == ("disk" in expected.values())


def test_other_weights_or_settings_find_nothing(weights):
    save(shelf := (store := Snapshots()).for_model(weights, "f16", ROOMY), 1)
    shelf.flush()
    assert held(store.for_model(weights, "f16", ROOMY))
    assert not held(store.for_model(weights, "q8_0", ROOMY))
    weights.path.write_bytes(b"WEIGHTS")
    assert not held(store.for_model(weights, "f16", ROOMY))


@pytest.mark.parametrize("at", [0, 8, 12, 16, 20, 28, 36, 44, 500, -1, "cut", "empty"])
def test_a_damaged_file_is_discarded(weights, at):
    save(Snapshots().for_model(weights, "", SnapshotBudget(0, ROOMY.disk)), 1)
    (file,) = on_disk(weights)
    data = bytearray(file.read_bytes())
    if isinstance(at, int):
        data[at] ^= 1
    file.write_bytes(data[: {"cut": -1, "empty": 0}.get(at)])
    assert not held(Snapshots().for_model(weights, "", ROOMY))
    assert not on_disk(weights)


def test_version_1_is_read(weights):
    """These bytes are the format. They must stay readable."""
    save(Snapshots().for_model(weights, "", SnapshotBudget(0, ROOMY.disk)), 1)
    on_disk(weights)[0].write_bytes(
        bytes.fromhex(
            "494d58535441544501000000624be5b0c2412435020000000000000001000000"
            "0000000003000000000000000700000000000000feffffffffffffff616263"
        )
    )
    (snapshot,) = (shelf := Snapshots().for_model(weights, "", ROOMY)).all()
    assert (snapshot.tokens, snapshot.least, shelf.read(snapshot)) == ([7, -2], 1, (b"abc", "disk"))


def test_a_failed_write_leaves_nothing(weights):
    def fill(_):
        raise OSError("No space left on device")

    shelf = Snapshots().for_model(weights, "", SnapshotBudget(0, ROOMY.disk))
    shelf.save([1], 0, SIZE, fill)
    assert not (shelf.all() or on_disk(weights))


def test_a_longer_state_replaces_its_start_only_if_it_can_be_rewound(weights):
    shelf = Snapshots().for_model(weights, "", ROOMY)
    for length in (100, 200, 150):
        save(shelf, 1, length)
        save(shelf, 2, length, least=length)
    found = sorted((s.tokens[0], len(s.tokens)) for s in shelf.all())
    assert found == [(1, 200), (2, 100), (2, 150), (2, 200)]


@pytest.mark.parametrize(("memory", "left"), [(0, []), (SIZE, [3])])
def test_reserved_memory_is_apart_from_the_budget_until_it_is_released(weights, memory, left):
    store, budget = Snapshots(), SnapshotBudget(memory, 0)
    others, own = (
        store.for_model(weights, "a", budget),
        store.for_model(weights, "b", budget, 2 * SIZE),
    )
    save(others, 9)
    for number in (1, 2, 3):
        save(own, number)
    assert (list(held(others)), list(held(own))) == ([9] * bool(memory), [2, 3])
    own.release()
    assert (list(held(others)), list(held(own))) == ([], left)


@pytest.mark.parametrize("memory", [0, 10 * SIZE])
def test_an_unstored_state_is_encrypted_and_goes_with_its_gateway(weights, memory):
    def fill(buffer):
        buffer[:] = b"tulip" * (SIZE // 5)

    def files():
        return list(weights.path.parent.glob("cache/snapshots/**/*.state"))

    tokens = tagged(range(1000, 1100), None, UNSTORED_SALT)
    with sealing_key() as key:
        budget = SnapshotBudget(memory, 100 * SIZE, sealing_key=key)
        (shelf := Snapshots().for_model(weights, "", budget)).save(tokens, 0, SIZE, fill)
        shelf.flush()
        (file,) = files()
        assert b"tulip" not in file.read_bytes()
        assert (1050).to_bytes(8, "little") not in file.read_bytes()
        with sealing_key():
            (snapshot,) = (shelf := Snapshots().for_model(weights, "", budget)).all()
        assert (snapshot.tokens, shelf.read(snapshot)) == (tokens, (b"tulip" * 200, "disk"))
        file.write_bytes(file.read_bytes()[:-20] + bytes(20))
        assert shelf.read(snapshot) is None
        shelf.save(tokens, 0, SIZE, fill)
        shelf.flush()
        assert files()
    assert not files()


def test_a_gateway_deletes_the_unstored_states_of_one_that_was_killed(weights):
    (left := weights.path.parent / "cache/snapshots/unstored/killed").mkdir(parents=True)
    left.with_suffix(".lock").touch()
    with sealing_key():
        assert not left.exists()
