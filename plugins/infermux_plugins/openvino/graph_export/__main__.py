import sys
from pathlib import Path

from safetensors import SafetensorError

from infermux.sdk import read_json
from infermux_plugins.openvino.graph_export.bert import write_encoder
from infermux_plugins.openvino.graph_export.layers import Checkpoint
from infermux_plugins.openvino.graph_export.whisper import write_whisper

exact = sys.argv[1] == "F32"
folder, target, *shards = map(Path, sys.argv[2:])
config = read_json(folder / "config.json")
try:
    if config["model_type"] == "whisper":
        write_whisper(Checkpoint(shards, "model.", eight_bits=not exact), config, folder, target)
    else:
        weights = Checkpoint(shards, "bert.", "roberta.", "mpnet.")
        write_encoder(weights, config, target, exact=exact)
except (SafetensorError, KeyError) as error:
    sys.exit(f"{folder} is truncated or damaged ({error!r}). Download or copy it again.")
