"""The .pte format. A program has no tokenizer or template, and may keep its weights in a .ptd."""

import contextlib
from pathlib import PurePosixPath

from msgspec import structs

from infermux.sdk import (
    InvalidModel,
    Listing,
    Metadata,
    Selection,
    TokenizerSpec,
    Weights,
    WeightsFormat,
    folder_sampling,
    folder_template,
    is_side_file,
    read_header,
    read_json,
)
from infermux_plugins.executorch.program import MAGIC, read_program


class PteFormat(WeightsFormat):
    name = "pte"
    suffix = ".pte"
    rank = 50
    is_compiled = True

    def recognizes(self, start: bytes) -> bool:
        return start[4:8] == MAGIC

    def files_of(self, model: str, listing: Listing) -> Selection:
        path, files = PurePosixPath(model), map(PurePosixPath, sorted(listing.names))
        near = (file for file in files if file.parent in (path.parent, path.parent.parent))
        side = [str(file) for file in near if is_side_file(file.name)]
        if not any("chat_template" in name for name in side):
            side += listing.vocabularies[:1]
        data = [name for name in (str(path.with_suffix(".ptd")),) if name in listing.names]
        return Selection(self.name, (model, *data), tuple(side))

    def check(self, weights: Weights) -> Weights:
        read_program(weights.path)
        return weights

    def metadata(self, weights: Weights) -> Metadata:
        """Trust the program: config.json describes its source, with a longer window and media."""
        program, folder = read_program(weights.path), self.side_folder(weights)
        template = folder_template(folder)
        for vocabulary in () if template else sorted(folder.glob("*.gguf")):
            with contextlib.suppress(InvalidModel):
                template = template or read_header(vocabulary).get("tokenizer.chat_template")
        return Metadata(
            architecture=read_json(folder / "config.json").get("model_type", ""),
            context=program.context,
            chat_template=template,
            sampling=folder_sampling(folder),
            vocabulary_size=program.constant("get_vocab_size") or 0,
            layers=program.constant("get_n_layers") or 0,
        )

    def tokenizer(self, weights: Weights) -> TokenizerSpec:
        spec = super().tokenizer(weights)
        if read_json(self.side_folder(weights) / "tokenizer_config.json"):
            return spec
        constants = read_program(weights.path).constants
        bos, ends = constants.get("get_bos_id", ()), constants.get("get_eos_ids", ())
        return structs.replace(spec, doubtful_bos=bos, doubtful_ends=ends)
