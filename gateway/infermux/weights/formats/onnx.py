"""An embedder or a reranker in ONNX, as Optimum and sentence-transformers export one."""

from pathlib import PurePosixPath

from infermux.weights.formats.folder import (
    FolderFormat,
    allows_full_precision,
    needs_shipped_graph,
    side_files,
    top_files,
)
from infermux.weights.formats.types import Listing, Selection


class Onnx(FolderFormat):
    name = "onnx"
    title = "ONNX"
    rank = 29

    def select(self, listing: Listing) -> Selection | None:
        """Select model.onnx, or the build that the tag names: "int8" is onnx/model_int8.onnx."""
        wanted = (
            "model.onnx" if allows_full_precision(listing) else f"model_{listing.tag}.onnx".lower()
        )
        for names in (listing.within("onnx"), top_files(listing)):
            for graph in (name for name in names if PurePosixPath(name).name.lower() == wanted):
                if needs_shipped_graph(listing):
                    # An ONNX model over 2 GB keeps its tensors in separate files.
                    data = (
                        name
                        for name in names
                        if name != graph and (name.startswith(graph) or "_attr__" in name)
                    )
                    return Selection(self.name, (graph, *data), side_files(listing))
        return None
