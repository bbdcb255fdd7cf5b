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
    """Tokens to add to a sequence, and how many of the last ones' logits are wanted."""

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
    # The tokens that the cache holds, the sequences, and the most tokens in one `decode`.
    capacity: int
    slots: int
    batch_size: int
    # Whether it has a recurrent state, which cannot be rewound at all.
    recurrent = False
    # Whether some of its state, a recurrent one or a sliding window, is rewound by checkpoints.
    checkpointed = False

    @abc.abstractmethod
    def decode(self, spans: Sequence[Span]) -> list[list[Logits]] | None:
        """Each span's logits, valid until the next call. None if the cache has no room."""

    @abc.abstractmethod
    def truncate(self, sequence: int, keep: int) -> None: ...

    @abc.abstractmethod
    def share(self, source: int, target: int, keep: int) -> None:
        """Make `target` the first `keep` tokens of `source`."""

    @abc.abstractmethod
    def state_size(self, sequence: int, *, checkpoint: bool = False) -> int:
        """A checkpoint is only the part of the state that `truncate` cannot rewind."""

    @abc.abstractmethod
    def copy_state(
        self, sequence: int, target: memoryview, *, checkpoint: bool = False
    ) -> None: ...

    @abc.abstractmethod
    def restore(self, sequence: int, state: memoryview, *, checkpoint: bool = False) -> bool:
        """False, with the sequence emptied, if there is no room or the state is of another kind."""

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
        """The same for a state that was saved and restored: the least that `keep` can be."""
        return 0

    def use_threads(self, count: int) -> None:
        """Use no more CPU threads than this, if their number can be changed."""
        return

    def adapter_stamp(self, adapter: str) -> str:
        """What tells this adapter from any other, as it was loaded. Raise if it could not be."""
        raise NotImplementedError

    def use_adapter(self, adapter: str | None) -> None:
        """Apply this one alone from now on. It is called only if some job has one."""
        raise NotImplementedError

    def back_up(self, sequence: int) -> None:
        """Set a sequence's recurrent state aside, in place of any that was."""
        raise NotImplementedError

    def roll_back(self, sequence: int, keep: int) -> None:
        """Return to the state that was set aside, when the sequence had `keep` tokens."""
        raise NotImplementedError

    def media_tokens(self, media: Media) -> MediaTokens:
        raise NotImplementedError

    def pieces(self, media: Media) -> dict[int, Piece]:
        """What each of its negative tokens stands for."""
        raise NotImplementedError

    def decode_piece(self, piece: Piece, sequence: int, position: int) -> bool:
        """False if the cache has no room. Part of the piece may then have been added."""
        raise NotImplementedError
