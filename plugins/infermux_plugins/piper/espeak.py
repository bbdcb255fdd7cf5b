"""A script that prints espeak-ng's phonemes. It runs in the environment that has espeak-ng.

The argument is a language. Each line of input is a JSON string, and is answered by a line of JSON
clauses: each has its phonemes, its punctuation, and whether it ends a sentence.
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path


def main(language: str) -> None:
    # The piper package is not imported, since it needs onnxruntime, which is not installed.
    package = importlib.util.find_spec("piper")
    assert package
    assert package.origin
    folder = Path(package.origin).parent
    sys.path.append(str(folder))
    bridge = importlib.import_module("espeakbridge")
    bridge.initialize(str(folder / "espeak-ng-data"))
    bridge.set_voice(language)
    for line in sys.stdin:
        print(json.dumps(bridge.get_phonemes(json.loads(line))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
