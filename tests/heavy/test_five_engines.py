"""One model's name, with SmolLM2 behind it on five engines."""

from infermux.testing import run_gateway
from infermux.testing.conformance import GREEDY
from tests import assets
from tests.assets import formats
from tests.support import QUESTION, text_of


def variants():
    """The litert engine needs `formats.litert_runtime()` on `sys.path`."""
    return [
        {"engine": "llamacpp", "source": assets.SMOL},
        {"engine": "openvino", "source": assets.SMOL},
        {"engine": "litert", "source": str(formats.smol_litertlm())},
        {
            "engine": "executorch",
            "source": str(formats.smol_pte()),
            "python": str(formats.executorch_env() / "python"),
        },
        {
            "engine": "transformers",
            "source": assets.SMOL,
            "python": str(formats.transformers_env() / "python"),
            "options": {"dtype": "float32"},
        },
    ]


def test_the_first_engine_that_is_there_serves(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(formats.litert_runtime())
    listed, uninstalled = variants(), {"python": str(tmp_path / "nowhere/python")}
    for gone, expected in enumerate(listed):
        left = [variant | uninstalled for variant in listed[:gone]] + listed[gone:]
        with run_gateway({"models": {"smol": {"context": 1024, "variants": left}}}) as gateway:
            response = gateway.chat(QUESTION, model="smol", **GREEDY)
        assert "Paris" in text_of(response)
        assert response.headers["x-infermux-engine"] == expected["engine"]
