"""Byte-level BPE tokenizers as OpenVINO graphs. OpenVINO's own converter needs Transformers."""

from pathlib import Path

import openvino
from openvino.preprocess import PrePostProcessor
from openvino_tokenizers import tokenizer_pipeline as steps

from infermux.sdk import read_json


def write_tokenizer(folder: Path, target: Path) -> None:
    given = read_json(folder / "tokenizer.json")
    added = {token["id"]: token["content"] for token in given["added_tokens"]}
    special = [token["id"] for token in given["added_tokens"] if token["special"]]
    model = steps.BPETokenizationStep.from_hf_json(given)
    decoder = steps.VocabDecoderStep.from_hf_json(
        given, model.vocab, added, special, is_byte_level=True
    )
    pipeline = steps.TokenizerPipeline()
    pipeline.add_steps(
        [
            steps.SpecialTokensSplit.from_string_iter(added[token] for token in special),
            steps.RegexSplitStep.byte_level_splitter(),
            steps.BytesToCharsStep(),
            model,
            steps.PaddingStep(added[special[0]], special[0]),
            decoder,
            steps.CharsToBytesStep(),
            steps.UTF8ValidateStep(),
        ]
    )
    encoding = PrePostProcessor(pipeline.get_tokenizer_ov_subgraph())
    for index in range(2):
        encoding.output(index).tensor().set_element_type(openvino.Type.i64)
    decoding = PrePostProcessor(pipeline.get_detokenizer_ov_subgraph())
    decoding.input().tensor().set_element_type(openvino.Type.i64)
    for name, graph in (("tokenizer", encoding.build()), ("detokenizer", decoding.build())):
        # GenAI refuses a tokenizer that does not say that it is from 2024.5 or later.
        graph.set_rt_info(openvino.__version__, "openvino_tokenizers_version")
        openvino.save_model(graph, target / f"openvino_{name}.xml", compress_to_fp16=False)
