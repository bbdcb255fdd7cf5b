"""GGUF: choosing among a repository's quantisations, shards and projectors, and checking them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import structs

from infermux.core.errors import InvalidModel
from infermux.core.variant import Weights
from infermux.weights.formats import gguf_files
from infermux.weights.formats.base import WeightsFormat
from infermux.weights.formats.folder import MODALITIES
from infermux.weights.formats.gguf_header import MAGIC, read_header
from infermux.weights.formats.gguf_vocabulary import has_tokenizer_json, tokenizer_json
from infermux.weights.formats.names import shard_names
from infermux.weights.formats.side_files import recommended_sampling
from infermux.weights.formats.types import Listing, Metadata, Selection, TokenizerSpec
from infermux.weights.sizes import gguf_cache

# The GGUF field for each recommended setting in generation_config.json.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
# The field in which our converter stores an embedder's prompts, as JSON.
PROMPTS_KEY = "infermux.prompts"
# llama.cpp's `pooling_type`.
_POOLINGS: dict[int, Literal["cls", "last"]] = {2: "cls", 3: "last"}
_RANK_POOLING = 4


class VocabularyOnly(InvalidModel):
    """A GGUF with no tensors, such as comes with a model of another format."""


class Gguf(WeightsFormat):
    name = "gguf"
    suffix = ".gguf"
    magic = MAGIC
    title = "GGUF"
    rank = 20

    def models(self, names: Iterable[str]) -> list[str]:
        return gguf_files.models_among(names, {})

    def models_in(self, listing: Listing) -> list[str]:
        """List the models, judging by the header of each file that is on disk, or else by name."""
        named = gguf_files.models_among(listing.names, listing.sizes)
        if listing.folder is None:
            return named
        found = []
        for name in gguf_files.first_shards(listing.names):
            try:
                is_model = not gguf_files.not_a_model(read_header(listing.folder / name))
            except (InvalidModel, OSError):
                is_model = name in named
            if is_model:
                found.append(name)
        return gguf_files.may_be_models(found) or found

    def select(self, listing: Listing) -> Selection | None:
        found = self.models_in(listing)
        if gguf_files.asks_for_a_draft(listing.tag):
            found = gguf_files.first_shards(listing.names)
        if not found:
            return None
        return self.files_of(gguf_files.pick_quant(found, listing.tag, listing.where), listing)

    def files_of(self, model: str, listing: Listing) -> Selection:
        names, sizes = listing.names, listing.sizes

        def companions(models: Sequence[str]) -> tuple[str | None, str | None]:
            head = gguf_files.mtp_head_of(model, models, names, sizes)
            return gguf_files.projector_of(model, models, names), head

        # `models_in` reads every header in the folder, so call it only if there is a companion.
        projector, head = companions(self.models_in(listing) if any(companions([])) else [])
        return Selection(self.name, shard_names(model), projector=projector, mtp_head=head)

    def check(self, weights: Weights) -> Weights:
        _check_gguf(weights.files)
        if weights.projector and not projects_into(weights.projector, weights.path):
            weights = structs.replace(weights, projector=None)
        if weights.mtp_head and not weights.mtp_head.is_file():
            weights = structs.replace(weights, mtp_head=None)
        return weights

    def metadata(self, weights: Weights) -> Metadata:
        return _gguf_metadata(weights)

    def side_folder(self, weights: Weights) -> Path:
        """Return the GGUF itself, which holds the tokenizer and the settings."""
        return weights.path

    def tokenizer(self, weights: Weights) -> TokenizerSpec:
        if not has_tokenizer_json(header := read_header(weights.path)):
            raise InvalidModel(f"Only llama.cpp reads the tokenizer of {weights.path}.")
        bos, eos, *ends = (
            header.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "eot", "eom")
        )
        adds_bos_by_default = header.get("tokenizer.ggml.pre") in ("llama-bpe", "tekken")
        return TokenizerSpec(
            text=msgspec.json.encode(tokenizer_json(header)).decode(),
            bos=bos,
            eos=eos,
            ends=tuple(ends),
            add_bos=bool(header.get("tokenizer.ggml.add_bos_token", adds_bos_by_default)),
        )


def projects_into(projector: Path, model: Path) -> bool:
    """Whether `projector` is a projector whose output matches the model's embedding length."""
    header, width = read_header(projector), read_header(model).get("{arch}.embedding_length")
    widths = {header.get(f"clip.{tower}.projection_dim") for tower in ("vision", "audio")}
    # Older LLaVA projectors give the width of the vision tower's own head.
    is_width_unknown = header.get("clip.has_llava_projector") or not any(widths)
    return header.architecture == "clip" and bool(is_width_unknown or width in widths)


def _check_gguf(files: Sequence[Path]) -> None:
    headers = [read_header(file) for file in files]
    first = headers[0]
    if (parts := first.get("split.count") or 1) != len(files):
        raise InvalidModel(
            f"{first.path} is one of {parts} parts.",
            "Keep the parts together, with their names ending like -00001-of-00002.gguf.",
        )
    if not any(header.tensors for header in headers):
        cause = f"{first.path} holds a vocabulary but no weights."
        raise VocabularyOnly(cause, "Choose a GGUF of the whole model.")
    # llama.cpp returns an error for most faults, but aborts on these.
    for key, limit in (("block_count", 512), ("embedding_length", 2**20)):
        if not isinstance(value := first.get(f"{{arch}}.{key}", 1), int) or not 0 < value <= limit:
            raise InvalidModel(f"{first.path} has an impossible {key}.", "Fetch it again.")
    # The user may have asked for a draft model, so the engine decides whether to accept one.
    if (what := gguf_files.not_a_model(first)) and what != gguf_files.DRAFT:
        raise InvalidModel(
            f"{first.path} is {what}, not a language model.", "Name the model's main GGUF."
        )


def _gguf_metadata(weights: Weights) -> Metadata:
    header = read_header(weights.path)
    projector = read_header(weights.projector).fields if weights.projector else {}
    pooling = header.get("{arch}.pooling_type")
    operation = "generate"
    if pooling == _RANK_POOLING or any(t.name.startswith("cls.") for t in header.tensors):
        operation = "rerank"
    elif pooling or header.get("{arch}.attention.causal") is False:
        operation = "embed"
    heads = header.get("{arch}.attention.head_count", 0)
    encoders = (
        name for tower, name in MODALITIES.items() if projector.get(f"clip.has_{tower}_encoder")
    )
    return Metadata(
        operation=operation,
        modalities=frozenset({"text", *encoders}),
        pooling=_POOLINGS.get(pooling, "mean"),
        prompts=msgspec.json.decode(header.get(PROMPTS_KEY) or "{}"),
        heads=max(heads) if isinstance(heads, list) else heads,
        architecture=header.architecture,
        context=header.get("{arch}.context_length") or None,
        chat_template=header.get("tokenizer.chat_template"),
        sampling=recommended_sampling(
            {name: header.get(key) for name, key in SAMPLING_KEYS.items()}
        ),
        vocabulary_size=next((t.shape[-1] for t in header.tensors if "token_embd" in t.name), 0),
        hidden_size=header.get("{arch}.embedding_length", 0),
        layers=header.get("{arch}.block_count", 0),
        **gguf_cache(header),
    )
