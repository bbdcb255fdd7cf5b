"""A stand-in for the Hugging Face hub."""

from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

from infermux.weights.sources.blobs import sha256_of
from tests.support import http_server, write_gguf

COMMIT = "c" * 40
# Of a larger file, which is sparse, only this much can be fetched.
SERVED = 2**22


def digest(file):
    return sha256_of(file) if file.stat().st_size <= SERVED else "0" * 64


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in hub that serves the folders under `hub.root`, into an empty cache."""
    state = SimpleNamespace(root=tmp_path / "hub", requests=[], fetched=[], status=None)
    # The offset that each download starts at, and what happens to its bytes on the way.
    state.offsets, state.spoil = [], lambda data: data
    # The headers of a 429, if that is the answer.
    state.limit, state.serves_parts = lambda action: None, True
    # Each commit's id and title, newest first. Every repository is served as it is now.
    state.commits = [(COMMIT, "Upload")]
    state.commit = lambda title: state.commits.insert(0, (f"{len(state.commits):040x}", title))
    # What /api/models knows of each model.
    state.index = []

    def search(query):
        words, (limit,) = query["search"][0].lower().split(), query["limit"]
        found = [one for one in state.index if all(word in one["id"].lower() for word in words)]
        found.sort(key=lambda one: -one[query["sort"][0]])
        fields = "id", *query["expand"]
        return [{k: v for k, v in one.items() if k in fields} for one in found[: int(limit)]]

    def entry(file):
        name = file.relative_to(state.root).as_posix().split("/", 2)[2]
        found = {
            "type": "file",
            "path": name,
            "size": file.stat().st_size,
            "oid": digest(file)[:40],
        }
        lfs = {"oid": digest(file), "size": found["size"], "pointerSize": 130}
        return found | ({"lfs": lfs} if file.suffix != ".json" else {})

    def handle(request):
        path = unquote(urlsplit(request.path).path).removeprefix("/api/models")
        state.requests.append(path)
        _, org, name, action, revision, file = [*path.split("/", 5), *[""] * 5][:6]
        folder = state.root / org / name
        if wait := state.limit(action):
            return request.answer(429, headers=wait)
        if state.status:
            return request.answer(state.status)
        if not path:
            return request.answer(200, search(parse_qs(urlsplit(request.path).query)))
        if name == "gated":
            return request.answer(403, headers={"x-error-code": "GatedRepo"})
        if not folder.is_dir():
            return request.answer(404, headers={"x-error-code": "RepoNotFound"})
        commit = state.commits[0][0]
        if revision not in ("", "main", commit):
            return request.answer(404, headers={"x-error-code": "RevisionNotFound"})
        if action == "tree":
            return request.answer(
                200, [entry(file) for file in folder.rglob("*") if file.is_file()]
            )
        if action == "commits":
            rest = {"message": "", "authors": [], "date": "2026-01-01T00:00:00.000Z"}
            return request.answer(200, [{"id": i, "title": t} | rest for i, t in state.commits])
        if action != "resolve":
            return request.answer(200, {"id": f"{org}/{name}", "sha": commit})
        with (folder / file).open("rb") as opened:
            data, size = opened.read(SERVED), (folder / file).stat().st_size
        first, _, last = request.headers.get("range", "bytes=0-")[6:].partition("-")
        if last and not state.serves_parts:
            return request.answer(400)
        start = int(first)
        headers = {"x-repo-commit": commit, "etag": f'"{digest(folder / file)}"'}
        headers["content-length"] = size - start
        if request.command == "GET":
            state.fetched.append(file)
            state.offsets.append(start)
        return request.answer(206 if start else 200, state.spoil(data[start:]), headers)

    with http_server(handle) as state.url:
        monkeypatch.setattr(constants, "ENDPOINT", state.url)
        template = state.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("INFERMUX_HOME", str(tmp_path / "home"))
        # For a command in a process of its own.
        state.env = {"HF_ENDPOINT": state.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        for quant in ("Q4_K_M", "Q8_0"):
            write_gguf(state.root / f"org/ggufs/m[1]-{quant}.gguf", quant=quant)
        yield state
