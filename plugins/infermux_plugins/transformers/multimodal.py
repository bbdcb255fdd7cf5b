"""Images and sounds, through the model's own processor."""

import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import transformers
from PIL import Image

from infermux.sdk import (
    InvalidModel,
    InvalidRequest,
    Media,
    Variant,
    content_token,
    encoder_pixels,
    quote,
    read_metadata,
    samples,
)
from infermux_plugins.transformers.loading import hub_options
from infermux_plugins.transformers.options import uses_optimum

_BEFORE, _AFTER = "qzbefore", "qzafter"
# Feature extractors silently truncate a longer sound, so it is split into clips.
_MAX_CLIP_SECONDS = 30
_MAX_CACHED_MEDIA = 1024
Columns = dict[str, list[int]]


class MediaEncoders:
    """Turns media into a model's inputs. The methods block, and are called from several threads."""

    def __init__(self, variant: Variant, modalities: frozenset[str]) -> None:
        assert variant.weights
        self._lock = threading.Lock()
        self._columns: dict[int, Columns] = {}
        template = read_metadata(variant.weights).chat_template
        try:
            self._processor = _load_processor(variant)
            self._markers = {modality: self._marker(modality, template) for modality in modalities}
        except (ImportError, ValueError, OSError, AttributeError) as error:
            raise InvalidModel(
                f"The model's processor cannot be loaded: {quote(str(error).strip(), 400)}.",
                'Install what it needs, often torchvision, or set `modalities = ["text"]`.',
            ) from None

    @classmethod
    def of(cls, variant: Variant) -> "MediaEncoders | None":
        assert variant.weights
        taken = read_metadata(variant.weights).modalities
        unused = {"text", "audio"} if uses_optimum(variant) else {"text"}
        modalities = frozenset[str](taken & (variant.modalities or taken)) - unused
        return cls(variant, modalities) if modalities else None

    def _marker(self, modality: str, template: str | None) -> str:
        """Return the text that the model's own template writes for an image or a sound."""
        before, after = ({"type": "text", "text": text} for text in (_BEFORE, _AFTER))
        parts = [before, {"type": modality}, after]
        text = template and self._processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": parts}], chat_template=template, tokenize=False
        )
        marker = (text or "").partition(_BEFORE)[2].partition(_AFTER)[0]
        return marker if marker.strip() else str(getattr(self._processor, f"{modality}_token"))

    def columns(self, media: Media) -> Columns:
        """Return the media's `input_ids`, and any other input that has a value for each token."""
        key = content_token(media)
        if not (found := self._columns.get(key)):
            inputs = self._process([media])
            found = {name: inputs[name][0].tolist() for name in inputs if _is_column(name)}
            with self._lock:
                if len(self._columns) >= _MAX_CACHED_MEDIA:
                    del self._columns[next(iter(self._columns))]
                self._columns[key] = found
        return found

    def tensors(self, media: Sequence[Media]) -> dict[str, Any]:
        """Return the pixels and features of all a prompt's media, joined for the model."""
        inputs = self._process(media)
        return {k: v for k, v in inputs.items() if not _is_column(k) and k != "attention_mask"}

    def _process(self, media: Sequence[Media]) -> Any:
        text, images, sounds = "", [], list[Any]()
        for item in media:
            if item.modality == "image":
                images.append(Image.fromarray(encoder_pixels(item)))
                text += self._markers["image"]
                continue
            rate = self._processor.feature_extractor.sampling_rate
            sound, step = samples(item, rate), rate * _MAX_CLIP_SECONDS
            for start in range(0, len(sound), step):
                # Less than a frame would leave the encoder with nothing.
                clip = sound[start : start + step].copy()
                clip.resize(max(len(clip), rate // 10), refcheck=False)
                sounds.append(clip)
                text += self._markers["audio"]
        given = {name: items for name, items in (("images", images), ("audio", sounds)) if items}
        try:
            with self._lock:
                return self._processor(
                    text=[text], **given, add_special_tokens=False, return_tensors="pt"
                )
        except ValueError as error:
            cause = f"The model cannot take this media: {quote(str(error), 300)}."
            remedy = "Send less, or in another shape."
            raise InvalidRequest(cause, remedy, param="messages") from None


def _is_column(name: str) -> bool:
    return name == "input_ids" or name.endswith("token_type_ids")


def _load_processor(variant: Variant) -> Any:
    assert variant.weights
    folder, settings = variant.weights.path, hub_options(variant.options)
    kind = type(transformers.AutoConfig.from_pretrained(folder, **settings))
    whole = None if find_spec("torchvision") else transformers.PROCESSOR_MAPPING.get(kind, None)
    parts = whole.get_attributes() if hasattr(whole, "get_attributes") and whole else []
    if "video_processor" not in parts:
        return transformers.AutoProcessor.from_pretrained(folder, **settings)

    # Leave out the video processor: it needs torchvision, and no request has video.
    class Loader(whole):  # type: ignore[misc, valid-type]
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in parts if name != "video_processor"]

    class Processor(whole):  # type: ignore[misc, valid-type]
        @classmethod
        def _get_arguments_from_pretrained(cls, *args: Any, **options: Any) -> list[Any]:
            found = iter(Loader._get_arguments_from_pretrained(*args, **options))
            return [None if name == "video_processor" else next(found) for name in parts]

        def check_argument_for_proper_class(self, name: str, part: Any) -> Any:
            return None if part is None else super().check_argument_for_proper_class(name, part)

    return Processor.from_pretrained(folder, **settings)
