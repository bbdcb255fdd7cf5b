"""OpenAI's /v1/images/generations."""

import base64
import io
import re
import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from infermux.api.dialects.sse import EVENT_STREAM, named_event
from infermux.core.dialect import Endpoint, OperationSpec, TaskCall, parse_body
from infermux.core.errors import EngineFailed, InvalidRequest, quote
from infermux.core.limits import Count, Limits
from infermux.core.operations import GenerateImage, Images
from infermux.core.record import Record

_SIZE = re.compile(r"\s*([1-9][0-9]{0,5})\s*[x*\u00d7]\s*([1-9][0-9]{0,5})\s*", re.IGNORECASE)
Prompt = Annotated[str, Meta(max_length=32_000)]


class ImagesBody(Struct):
    prompt: Annotated[str, Meta(pattern=r"\S", max_length=32_000)]
    model: str | None = None
    n: Count | None = None
    size: str | None = None
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: Annotated[int, Meta(ge=0, le=100)] | None = None
    background: Literal["auto", "opaque", "transparent"] | None = None
    stream: bool | None = None
    # Fields that diffusion servers add. The seed -1 means a random seed.
    seed: Annotated[int, Meta(ge=-1, le=2**62)] | None = None
    negative_prompt: Prompt | None = None
    num_inference_steps: Count | None = None
    steps: Count | None = None
    guidance_scale: Annotated[float, Meta(ge=0, le=100)] | None = None


class ImageData(Struct):
    b64_json: str | UnsetType = UNSET
    url: str | UnsetType = UNSET


class ImageList(Struct):
    created: int
    data: list[ImageData]
    output_format: str


def decode_images(raw: dict[str, Any], limits: Limits, record: Record) -> TaskCall:
    body = parse_body(raw, ImagesBody)
    if body.background == "transparent":
        raise InvalidRequest("Backgrounds are opaque.", "Leave it out.", param="background")
    task = GenerateImage(
        model=body.model or "",
        prompt=body.prompt,
        negative_prompt=body.negative_prompt or None,
        count=body.n or 1,
        size=_parse_size(body.size),
        seed=None if body.seed == -1 else body.seed,
        steps=body.num_inference_steps or body.steps,
        guidance=body.guidance_scale,
    )
    _check_limits(task, limits)
    kind = body.output_format or "png"

    def render(answer: Images) -> bytes:
        created, found = int(time.time()), []
        for image in answer.images:
            data, size = _convert(image, kind, body.output_compression, task)
            found.append((base64.b64encode(data).decode(), size))
        if body.stream:
            return b"".join(_completed_event(data, size, kind, created) for data, size in found)
        linked = body.response_format == "url"
        pictures = [
            ImageData(url=f"data:image/{kind};base64,{data}") if linked else ImageData(data)
            for data, _ in found
        ]
        return msgspec.json.encode(ImageList(created, pictures, kind))

    return TaskCall(task, render, EVENT_STREAM if body.stream else "application/json")


def _parse_size(given: str | None) -> tuple[int, int] | None:
    if not given or given.lower() == "auto":
        return None
    if not (found := _SIZE.fullmatch(given)):
        cause = f"`size` is {quote(given)}."
        raise InvalidRequest(cause, 'Write it like "1024x768", or "auto".', param="size")
    return int(found[1]), int(found[2])


def _check_limits(task: GenerateImage, limits: Limits) -> None:
    width, height = task.size or (0, 0)
    for param, asked, key, unit in (
        ("n", task.count, "images", "images"),
        ("size", width * height, "generated_pixels", "pixels"),
        ("num_inference_steps", task.steps or 0, "image_steps", "steps"),
    ):
        if asked > (limit := getattr(limits, key)):
            cause = f"`{param}` asks for more than {limit:,} {unit}."
            raise InvalidRequest(cause, f"Ask for less, or raise `limits.{key}`.", param=param)


def _convert(data: bytes, kind: str, quality: int | None, task: GenerateImage) -> tuple[bytes, str]:
    """Convert a model's image to the requested format. Return it, and its size as "WxH"."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP")) as image:
            size = f"{image.width}x{image.height}"
            if task.size not in (None, image.size):
                cause = f"This model made an image of {size}, and not of the size asked for."
                raise InvalidRequest(cause, "Ask for a size that it takes.", param="size")
            if image.format == kind.upper() and quality is None:
                return data, size
            file = io.BytesIO()
            image.convert("RGB").save(file, kind, quality=95 if quality is None else quality)
            return file.getvalue(), size
    except (OSError, Image.DecompressionBombError):
        raise EngineFailed("The model's reply is not an image.", "Check its log.") from None


def _completed_event(data: str, size: str, kind: str, created: int) -> bytes:
    usage: dict[str, object] = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
    usage["input_tokens_details"] = {"image_tokens": 0, "text_tokens": 0}
    facts = {"size": size, "output_format": kind, "quality": "auto", "background": "opaque"}
    event = {"type": "image_generation.completed", "b64_json": data, "created_at": created}
    return named_event({**event, **facts, "usage": usage})


GENERATE_IMAGE = OperationSpec(
    name="generate_image",
    task=GenerateImage,
    answer=Images,
    is_sound=lambda task, answer: len(answer.images) == task.count,
    endpoints=(
        Endpoint(
            name="images",
            path="/v1/images/generations",
            summary="Make images from a prompt.",
            decode=decode_images,
            stream_type=EVENT_STREAM,
            body=ImagesBody,
            reply=ImageList,
        ),
    ),
)
