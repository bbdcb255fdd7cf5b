"""Generated media, and a loader that resolves every host name to loopback."""

import base64
import contextlib
import io
import select
import socket

import av
import numpy as np
import pytest
from PIL import Image

from infermux.core.limits import MediaLimits
from infermux.media.loader import MediaLoader, MediaSource
from infermux.media.settings import MediaSettings
from infermux.system import loop
from tests.support import http_server

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(colour=RED, size=(8, 8)):
    return saved(Image.new("RGB", size, colour))


def sound(container="wav", codec="pcm_s16le", rate=48000, layout="stereo", seconds=0.5, **options):
    """A 440 Hz tone at half of full scale, on every channel."""
    tone = np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate).astype(np.float32) / 2
    channels = len(av.AudioLayout(layout).channels)
    frame = av.AudioFrame.from_ndarray(np.repeat(tone, channels)[None], "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    file = io.BytesIO()
    with av.open(file, "w", format=container, container_options=options) as output:
        output.metadata["title"] = "private"
        stream = output.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def data_url(data, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def source(value, modality="image"):
    if isinstance(value, MediaSource):
        return value
    return MediaSource(modality, "field", **{"data" if isinstance(value, bytes) else "link": value})


def config(**keys):
    """Settings and limits that, unless told otherwise, allow `cdn.test` on loopback."""
    limits = {key: keys.pop(key) for key in MediaLimits.__struct_fields__ if key in keys}
    usual = {"allowed_domains": ("cdn.test",), "allowed_networks": ("127.0.0.1",)}
    return MediaSettings(**usual | keys), MediaLimits(**limits)


async def loopback(host):
    return ["127.0.0.1"]


@contextlib.asynccontextmanager
async def opened(resolver=loopback, tls=None, on_fetch=None, **keys):
    loader = MediaLoader(*config(**keys), resolver=resolver, tls=tls, on_fetch=on_fetch)
    async with contextlib.aclosing(loader):
        yield loader


def load_all(values, modality="image", **keys):
    async def run():
        async with opened(**keys) as loader:
            return await loader.load([source(value, modality) for value in values])

    return loop.run(run())


def load(value, modality="image", **keys):
    return load_all([value], modality, **keys)[0]


def refusal(kind, value, modality="image", **keys):
    with pytest.raises(kind) as caught:
        load(value, modality, **keys)
    assert caught.value.param == "field"
    assert caught.value.remedy
    assert "token" not in str(caught.value)
    return str(caught.value)


@contextlib.contextmanager
def site(handle=lambda request: request.answer(200, picture())):
    """The URL of a server that is called `cdn.test`, and the requests that it has had."""
    seen = []

    def record(request):
        seen.append(request)
        with contextlib.suppress(ConnectionError):
            handle(request)

    with http_server(record) as url:
        yield url.replace("127.0.0.1", "cdn.test"), seen


def redirect(location, status=302):
    return lambda request: request.answer(status, headers={"location": location})


@contextlib.contextmanager
def untouched(host="127.0.0.1", port=0):
    """The port of a server that must get no connection."""
    with socket.create_server((host, port)) as server:
        yield server.getsockname()[1]
        assert not select.select([server], [], [], 0)[0], "the server got a connection"
