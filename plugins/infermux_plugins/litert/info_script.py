"""Prints a bundle's `BundleInfo` as JSON: info_script.py FOLDER_OF_LITERT_LM BUNDLE."""

import json
import sys

if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    from litert_lm import LiteRtLmModality, ModelInfo

    with ModelInfo(sys.argv[2]) as info:
        kinds = {"text": LiteRtLmModality.TEXT}
        if info.input_modalities.vision:
            kinds["image"] = LiteRtLmModality.VISION
        if info.input_modalities.audio:
            kinds["audio"] = LiteRtLmModality.AUDIO
        found = {
            "context": info.max_context_tokens,
            "dynamic": info.is_dynamic_context,
            "speculates": bool(info.llm and info.llm.has_speculative_decoding_support()),
            "image_tokens": info.max_vision_token_budget,
            "backends": {name: info.supported_backends_for_modality(kinds[name]) for name in kinds},
        }
        print(json.dumps(found))
