"""What a `Batcher` needs of an engine: a forward pass, and control of the KV cache."""

import abc
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from infermux.core.request import Media
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.tokens.matchers import Matchers
from infermux.runtime.tokens.model import MediaTokens
from infermux.runtime.tokens.sampler import Logits

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Span(NamedTuple):
    """Tokens to append to a sequence. Logits are returned for the last `logits` of them."""

    sequence: int
    position: int
    tokens: Sequence[int]
    logits: int


class Piece(NamedTuple):
    """Embeddings that are prefilled in one go: an image, a tile of one, or a stretch of audio."""

    media: Media
    number: int
    positions: int
    size: int


class Decoder(abc.ABC):
    """A model whose sequences, numbered from 0, share one KV cache.

    The defaults suit a text model with full attention. `matcher`, `media_tokens`, `pieces` and
    `adapter_stamp` are called from any thread, and the rest only from the engine's.
    """

    tokenizer: Tokenizer
    # The KV cache's size in tokens, the number of sequences, and the token limit of one `decode`.
    capacity: int
    slots: int
    batch_size: int
    # Whether the model has a recurrent state, which `truncate` cannot rewind at all.
    recurrent = False
    # Whether the model has a recurrent state or a sliding window, which checkpoints rewind.
    checkpointed = False

    @abc.abstractmethod
    def decode(self, spans: Sequence[Span]) -> list[list[Logits]] | None:
        """Return each span's logits, valid until the next call, or None if the KV cache is full."""

    @abc.abstractmethod
    def truncate(self, sequence: int, keep: int) -> None: ...

    @abc.abstractmethod
    def share(self, source: int, target: int, keep: int) -> None:
        """Make `target` the first `keep` tokens of `source`."""

    @abc.abstractmethod
    def state_size(self, sequence: int, *, checkpoint: bool = False) -> int:
        """Return the state's bytes. A checkpoint is only the part that `truncate` cannot rewind."""

    @abc.abstractmethod
    def copy_state(
        self, sequence: int, target: memoryview, *, checkpoint: bool = False
    ) -> None: ...

    @abc.abstractmethod
    def restore(self, sequence: int, state: memoryview, *, checkpoint: bool = False) -> bool:
        """Load a saved state. If it does not fit or match, empty the sequence and return False."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def matcher(self, schema: dict[str, Any]) -> "LLMatcher":
        return self._matchers(schema)

    @functools.cached_property
    def _matchers(self) -> Matchers:
        return Matchers(self.tokenizer)

    def can_resume(self, sequence: int, length: int, keep: int) -> bool:
        """Whether a sequence of `length` tokens can be truncated to `keep` with no checkpoint."""
        return True

    def least_prefix(self, length: int) -> int:
        """Return the shortest prefix that a restored state of `length` tokens can be cut to."""
        return 0

    def use_threads(self, count: int) -> None:
        """Use no more CPU threads than this, if their number can be changed."""
        return

    def adapter_stamp(self, adapter: str) -> str:
        """Return a unique id for the adapter as it was loaded. Raise if it failed to load."""
        raise NotImplementedError

    def use_adapter(self, adapter: str | None) -> None:
        """Apply only this adapter to later steps. Called only if some job has an adapter."""
        raise NotImplementedError

    def back_up(self, sequence: int) -> None:
        """Back up a sequence's recurrent state, replacing any earlier backup."""
        raise NotImplementedError

    def roll_back(self, sequence: int, keep: int) -> None:
        """Restore the backup, which was made when the sequence had `keep` tokens."""
        raise NotImplementedError

    def media_tokens(self, media: Media) -> MediaTokens:
        raise NotImplementedError

    def pieces(self, media: Media) -> dict[int, Piece]:
        """Return the piece that each of the media's negative tokens stands for."""
        raise NotImplementedError

    def decode_piece(self, piece: Piece, sequence: int, position: int) -> bool:
        """Prefill a piece. False if the KV cache is full, which may leave part of it added."""
        raise NotImplementedError
