"""A Diffusers pipeline as Optimum exports it to OpenVINO IR: a folder for each of its parts."""

import re

from infermux.core.errors import InvalidModel
from infermux.core.variant import Weights
from infermux.weights.formats.openvino import OpenVinoIr
from infermux.weights.formats.side_files import read_json
from infermux.weights.formats.types import Listing, Metadata, Selection

_INDEX = "model_index.json"
_PARTS = (
    *("unet", "transformer", "vae_decoder", "scheduler"),
    *(part + number for part in ("text_encoder", "tokenizer") for number in ("", "_2", "_3")),
)
_GRAPH = re.compile(r"\w+/openvino_\w+\.(xml|bin)")


class DiffusionIr(OpenVinoIr):
    name = "diffusion"
    suffix = ""
    magic = b""
    title = "OpenVINO IR"
    rank = 90

    def select(self, listing: Listing) -> Selection | None:
        if not listing.has(_INDEX):
            return None
        files = [name for part in _PARTS for name in listing.within(part)]
        if not (graphs := tuple(filter(_GRAPH.fullmatch, files))):
            raise InvalidModel(
                f"{listing.where} holds a Diffusers pipeline that is not in OpenVINO IR.",
                'Use an export, such as "OpenVINO/stable-diffusion-v1-5-int8-ov", or make one with '
                "`optimum-cli export openvino`, or name a server that runs it as a `remote` model.",
            )
        settings = (name for name in files if name.endswith("config.json"))
        return Selection(self.name, graphs, (_INDEX, *settings))

    def metadata(self, weights: Weights) -> Metadata:
        widths = read_json(weights.path / "vae_decoder/config.json").get("block_out_channels")
        return Metadata(
            architecture=read_json(weights.path / _INDEX).get("_class_name", ""),
            operation="generate_image",
            # The channels of the VAE decoder's full-resolution block.
            hidden_size=widths[0] if widths else 128,
        )
