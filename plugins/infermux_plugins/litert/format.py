"""The .litertlm format. A repository holds one bundle for each target."""

from types import MappingProxyType

from infermux.sdk import (
    InvalidModel,
    Metadata,
    TokenizerSpec,
    Weights,
    WeightsFormat,
    recommended_sampling,
)
from infermux_plugins.litert.bundle import MAGIC, read_bundle


class BundleFormat(WeightsFormat):
    name = "litertlm"
    suffix = ".litertlm"
    magic = MAGIC
    rank = 40
    is_compiled = True
    lookalikes = MappingProxyType(
        {".task": "is a MediaPipe bundle for browsers and apps, which no engine here reads."}
    )

    def check(self, weights: Weights) -> Weights:
        read_bundle(weights.path)
        return weights

    def metadata(self, weights: Weights) -> Metadata:
        """The header has only a default context. The engine asks the graph for its limit."""
        bundle = read_bundle(weights.path)
        return Metadata(
            architecture=bundle.architecture,
            modalities=bundle.modalities,
            chat_template=bundle.chat_template,
            sampling=recommended_sampling(bundle.sampling),
        )

    def tokenizer(self, weights: Weights) -> TokenizerSpec:
        if not (text := read_bundle(weights.path).tokenizer_json()):
            raise InvalidModel(f"Only LiteRT-LM reads the tokenizer of {weights.path}.")
        # LiteRT-LM adds the BOS token itself, and stops at the EOS token.
        return TokenizerSpec(text=text, add_bos=False)
