"""Make what `make test-engines` and `make test-operations` need, ahead of their first use."""

import os
from concurrent.futures import ThreadPoolExecutor

from benchmarks import peers
from tests import assets
from tests.assets import programs

os.environ["INFERMUX_HOME"] = str(assets.CACHE / "home")
# Beside other work, torch's threads would spend their time waiting for one another.
os.environ["OMP_NUM_THREADS"] = "1"

MODELS = (
    *(assets.smol_ir, assets.smol_split_gguf, assets.smolvlm_gguf, assets.minilm_gguf),
    *(assets.minilm_ir, assets.reranker_ir, assets.whisper_ir, assets.tiny_gemma_gguf),
    *(assets.tiny_gemma_with_projector, assets.tiny_gemma_ir, assets.tiny_gemma3_ir),
    *(assets.tiny_encoders, assets.tiny_diffusion_ir, lambda: assets.tiny("")),
)
PROGRAMS = (
    *(programs.compose, programs.kubernetes),
    *(programs.chromium, programs.systemd_analyze, programs.prometheus),
    *(assets.axe_core, assets.ollama_js, assets.langchain, lambda: peers.installed("ollama")),
)

with ThreadPoolExecutor() as pool:
    # One list mostly waits for the network, and the other computes.
    list(pool.map(lambda makers: [make() for make in makers], (MODELS, PROGRAMS)))
