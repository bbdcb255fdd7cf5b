"""OpenVINO's IR, as Optimum exports it. Several engines read it."""

import re
from pathlib import Path
from xml.etree import ElementTree

from infermux.core.errors import InvalidModel
from infermux.core.variant import Weights
from infermux.weights.formats.folder import (
    FolderFormat,
    allows_full_precision,
    needs_shipped_graph,
    side_files,
    top_files,
)
from infermux.weights.formats.types import Listing, Selection

# Where our converter puts an embedder's graph for CPUs.
QUICK_GRAPH = "int8/openvino_model.xml"
_MAIN_GRAPHS = ("openvino_model.xml", "openvino_language_model.xml", "openvino_encoder_model.xml")
# Where sentence-transformers puts its export.
_SHIPPED_EXPORT = ("openvino/openvino_model.xml", "openvino/openvino_model.bin")


class OpenVinoIr(FolderFormat):
    name = "openvino"
    suffix = ".xml"
    magic = b"<?xml"
    title = "OpenVINO IR"
    rank = 10

    def select(self, listing: Listing) -> Selection | None:
        top = top_files(listing)
        if not any(name in top for name in _MAIN_GRAPHS):
            if (
                allows_full_precision(listing)
                and all(map(listing.has, _SHIPPED_EXPORT))
                and needs_shipped_graph(listing)
            ):
                return Selection(self.name, _SHIPPED_EXPORT, side_files(listing))
            return None
        if listing.tag:
            return None
        parts = tuple(name for name in top if re.fullmatch(r"openvino_\w+\.(xml|bin)", name))
        return Selection(self.name, parts, side_files(listing))

    def check(self, weights: Weights) -> Weights:
        for file in weights.files:
            if file.suffix == ".xml":
                _check_ir(file)
        return weights


def _check_ir(graph: Path) -> None:
    remedy = "Download or export the model again."
    constant_ends = []
    try:
        for _, node in ElementTree.iterparse(graph):
            if node.tag == "data" and "offset" in node.attrib and "size" in node.attrib:
                constant_ends.append(int(node.attrib["offset"]) + int(node.attrib["size"]))
            # The whole tree is half a million objects, and Python would not give that memory back.
            node.clear()
    except (ElementTree.ParseError, ValueError) as error:
        raise InvalidModel(f"{graph} is damaged ({error}).", remedy) from None
    data = graph.with_suffix(".bin")
    if constant_ends and (not data.is_file() or data.stat().st_size < max(constant_ends)):
        raise InvalidModel(f"{data} is missing or truncated.", remedy)
