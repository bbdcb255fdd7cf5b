"""The names of OpenAI's speech and image models, which many clients cannot be told to change."""

import contextlib

from infermux.catalog.catalog import Catalog
from infermux.catalog.entry import CatalogEntry
from infermux.core.errors import ModelNotFound
from infermux.core.record import Caller
from infermux.fleet.fleet import Fleet
from infermux.request_path.search import may_be_server

_TRANSCRIBERS = ("whisper-1", "gpt-4o-transcribe", "gpt-4o-mini-transcribe")
# By operation: OpenAI's names, and a word that shows an unfetched source to be such a model.
_NAMES = {
    "transcribe": (_TRANSCRIBERS, "whisper"),
    "translate": (_TRANSCRIBERS, "whisper"),
    "speak": (("tts-1", "tts-1-hd", "gpt-4o-mini-tts"), "piper"),
    "generate_image": (("dall-e-2", "dall-e-3", "gpt-image-1"), "diffusion"),
}


async def local_name(
    asked: str, operation: str, caller: Caller, catalog: Catalog, fleet: Fleet
) -> str:
    """Map an OpenAI name that the config lacks to the caller's only model for that operation.

    Any other name is returned unchanged.
    """
    names, word = _NAMES.get(operation, ((), ""))
    if asked.casefold() not in names:
        return asked
    with contextlib.suppress(ModelNotFound):
        catalog.names.find(asked)
        return asked
    models = {name: entries for name, entries in catalog.models.items() if caller.may_use(name)}
    await fleet.resolve_local(entry for entries in models.values() for entry in entries)
    able = [name for name in models if any(_serves(one, operation, word) for one in models[name])]
    return able[0] if len(able) == 1 else asked


def _serves(entry: CatalogEntry, operation: str, word: str) -> bool:
    if entry.variant is None:
        return entry.config.task == operation or word in entry.config.source.casefold()
    operations = entry.variant.capabilities.operations
    # A server with no `task` claims every operation, and a chat server must not be sent audio.
    is_guess = "generate" in operations and may_be_server(entry)
    return operation in operations and not is_guess
