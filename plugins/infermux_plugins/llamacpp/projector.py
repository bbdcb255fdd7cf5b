"""Images and audio, through llama.cpp's mtmd library."""

import contextlib
import ctypes
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from infermux.sdk import (
    EngineFailed,
    InvalidRequest,
    Media,
    MediaTokens,
    Piece,
    Placement,
    Weights,
    content_token,
    encoder_pixels,
    samples,
)
from infermux_plugins.llamacpp.api import lib, mtmd
from infermux_plugins.llamacpp.backends import device_list
from infermux_plugins.llamacpp.library import chosen_gpus, load_error

_TEXT_CHUNK = 0
_MAX_CACHED_LAYOUTS = 1024


class _Layout(NamedTuple):
    tokens: MediaTokens
    # Each piece's number, positions and size, by the token that stands for it.
    pieces: dict[int, tuple[int, int, int]]


class Projector:
    """`tokens` and `pieces` may be called from any thread, and the rest only from the engine's."""

    def __init__(self, weights: Weights, model: Any, placement: Placement, batch: int) -> None:
        assert weights.projector
        gpu = device_list(chosen_gpus(placement))[0]
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.device = gpu is not None, gpu
        params.n_threads, params.print_timings, params.warmup = placement.threads, False, False
        self.context = mtmd.mtmd_init_from_file(os.fsencode(weights.projector), model, params)
        if not self.context:
            raise load_error(weights, 'Correct `projector`, or set modalities = ["text"].')
        self._batch = batch
        # An LRU cache, since agents send every image again on every turn.
        self._layouts: OrderedDict[int, _Layout] = OrderedDict()
        self._layout_lock = threading.Lock()
        # The media in prefill with its chunks, and the piece whose embeddings are ready.
        self._current: tuple[Media, list[Any]] | None = None
        self._cleanup = contextlib.ExitStack()
        self._encoded_piece: int | None = None

    def tokens(self, media: Media) -> MediaTokens:
        return self._layout(media).tokens

    def pieces(self, media: Media) -> dict[int, Piece]:
        return {token: Piece(media, *facts) for token, facts in self._layout(media).pieces.items()}

    def _layout(self, media: Media) -> _Layout:
        key = content_token(media)
        # One at a time, since preparing a large image takes hundreds of megabytes.
        with self._layout_lock:
            layout = self._layouts.pop(key, None) or self._compute_layout(media, key)
            self._layouts[key] = layout
            if len(self._layouts) > _MAX_CACHED_LAYOUTS:
                self._layouts.popitem(last=False)
        return layout

    def _compute_layout(self, media: Media, key: int) -> _Layout:
        tokens: list[int] = []
        pieces, total = {}, 0
        with self._chunks(media) as chunks:
            for number, chunk in enumerate(chunks):
                size = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                total += size
                if mtmd.mtmd_input_chunk_get_type(chunk) == _TEXT_CHUNK:
                    count = ctypes.byref(ctypes.c_size_t())
                    tokens += mtmd.mtmd_input_chunk_get_tokens_text(chunk, count)[:size]
                    continue
                if size > self._batch and mtmd.mtmd_decode_use_non_causal(self.context, chunk):
                    cause = f"This model prefills an image's {size} tokens at once."
                    raise InvalidRequest(cause, f"Raise its `options.batch` to {size} or more.")
                positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
                pieces[key - number] = number, positions, size
                tokens += [key - number] * positions
        return _Layout(MediaTokens(tokens, total), pieces)

    @contextlib.contextmanager
    def _chunks(self, media: Media) -> Iterator[list[Any]]:
        with contextlib.ExitStack() as stack:
            if media.modality == "image":
                array: Any = np.ascontiguousarray(encoder_pixels(media))
                data = array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
                bitmap = mtmd.mtmd_bitmap_init(array.shape[1], array.shape[0], data)
            else:
                rate = mtmd.mtmd_get_audio_sample_rate(self.context)
                array = samples(media, rate)
                # A clip of only a few frames would come to no token at all.
                array = np.pad(array, (0, max(rate // 2 - len(array), 0)))
                data = array.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                bitmap = mtmd.mtmd_bitmap_init_from_audio(len(array), data)
            stack.callback(mtmd.mtmd_bitmap_free, bitmap)
            chunks = mtmd.mtmd_input_chunks_init()
            stack.callback(mtmd.mtmd_input_chunks_free, chunks)
            marker = mtmd.mtmd_get_marker(self.context)
            text = ctypes.pointer(mtmd.mtmd_input_text(marker, len(marker), False, True))
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            if mtmd.mtmd_tokenize(self.context, chunks, text, bitmaps, 1):
                cause = f"llama.cpp could not prepare the {media.modality}."
                raise InvalidRequest(cause, "Send another.")
            count = mtmd.mtmd_input_chunks_size(chunks)
            yield [mtmd.mtmd_input_chunks_get(chunks, number) for number in range(count)]

    def decode(self, context: Any, piece: Piece, sequence: int, position: int) -> int:
        """Prefill a piece into a sequence. Returns llama_decode's status."""
        if not self._current or self._current[0] is not piece.media:
            self._free_current()
            self._current = piece.media, self._cleanup.enter_context(self._chunks(piece.media))
        chunk = self._current[1][piece.number]
        if self._encoded_piece != piece.number:
            self._encoded_piece = None
            if mtmd.mtmd_encode_chunk(self.context, chunk):
                cause = f"llama.cpp could not encode the {piece.media.modality}."
                raise EngineFailed(cause, "Retry, or send a smaller one.")
            self._encoded_piece = piece.number
        status: int = mtmd.mtmd_helper_decode_image_chunk(
            *(self.context, context, chunk, mtmd.mtmd_get_output_embd(self.context)),
            *(position, sequence, self._batch, ctypes.byref(lib.llama_pos())),
            *(mtmd.mtmd_helper_post_decode_callback(), None),
        )
        return status

    def _free_current(self) -> None:
        self._current = self._encoded_piece = None
        self._cleanup.close()

    def close(self) -> None:
        self._free_current()
        mtmd.mtmd_free(self.context)
