"""A program on this machine's CPU, a step at a time.

ExecuTorch's own text runner aborts on a character that is split across tokens, and refuses a
prompt longer than one step.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib
from numpy.typing import NDArray

from infermux.sdk import (
    InvalidModel,
    Job,
    JsonTokenizer,
    SerialBackend,
    StepSampler,
    StepSamplers,
    Weights,
    common_prefix,
    quote,
)
from infermux_plugins.executorch.options import Options
from infermux_plugins.executorch.program import read_program

_KERNELS = ("extension/llm/custom_ops/*custom_ops_aot_lib.*", "kernels/quantized/*_ops_aot_lib.*")
# Operators that show a cache to be a ring, in which new tokens overwrite old ones.
_RING_CACHE_OPERATORS = ("with_indices", "remainder")


class HostBackend(SerialBackend[StepSampler]):
    def __init__(self, weights: Weights, options: Options, threads: int) -> None:
        super().__init__()
        self.tokenizer = JsonTokenizer(weights)
        self._samplers = StepSamplers(self.tokenizer)
        self._files = [str(file) for file in weights.files]
        program = read_program(weights.path)
        tokens, positions = program.methods["forward"]
        self._batch_size = min(options.batch, tokens.sizes[1])
        # Optimum's exports take each token's position, and ExecuTorch's own take the first's.
        self._all_positions = positions.sizes[0] > 1
        self._cached: list[int] = []  # The tokens in the program's KV cache.
        self._salt = ""
        # Load the kernels directly, since importing their modules would load torch's compiler too.
        package = Path(portable_lib.__file__).parents[2]
        for library in (found for pattern in _KERNELS for found in package.glob(pattern)):
            torch.ops.load_library(str(library))
        portable_lib._unsafe_reset_threadpool(threads)
        try:
            self._module: Any = portable_lib._load_for_executorch(*self._files)
            self._can_rewind, self._can_restart = self._probe_cache()
        except RuntimeError as error:
            cause = f"ExecuTorch cannot run {weights.path}: {quote(str(error), 300)}."
            remedy = "Export it with this release, and keep any .ptd beside it under the same name."
            raise InvalidModel(cause, remedy) from None
        if any(sign in name for name in program.operators for sign in _RING_CACHE_OPERATORS):
            self._can_rewind = False

    def _probe_cache(self) -> tuple[bool, bool]:
        """Return whether a position can be rewritten, and whether position 0 resets the state.

        A recurrent layer makes the first false, and the file doesn't say if it has one.
        """
        first, second, rewound, restarted = (self._forward([5 + at], at) for at in (0, 1, 1, 0))
        return np.allclose(second, rewound, atol=1e-4), np.allclose(first, restarted, atol=1e-4)

    def _forward(self, tokens: list[int], at: int) -> NDArray[np.float32]:
        """Return the logits that follow the last token."""
        positions = list(range(at, at + (len(tokens) if self._all_positions else 1)))
        logits = self._module.forward((torch.tensor([tokens]), torch.tensor(positions)))[0]
        return np.array(logits.float().numpy().reshape(-1, logits.shape[-1])[-1])

    def prepare(self, job: Job) -> StepSampler:
        return self._samplers(job)

    def serve(self, job: Job, prepared: StepSampler) -> None:
        # The last token is always evaluated again, for its logits.
        keep = common_prefix(self._cached, job.tokens[:-1])
        if job.cache_salt != self._salt or (keep < len(self._cached) and not self._can_rewind):
            keep, self._salt = 0, job.cache_salt
        if not keep and not self._can_restart:
            self._module = None
            self._module = portable_lib._load_for_executorch(*self._files)
        del self._cached[keep:]
        job.cached, pending = keep, job.tokens[keep:]
        while self.wanted(job):
            tokens, pending = pending[: self._batch_size], pending[self._batch_size :]
            logits = self._forward(tokens, len(self._cached))
            self._cached += tokens
            if not pending:
                if (token := prepared(logits)) is None:
                    return
                pending = [token]

    def close(self) -> None:
        self._module = None
