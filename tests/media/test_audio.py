import io
import struct
import subprocess
import sys
import threading
import wave

import av
import numpy as np
import pytest

from infermux.core.errors import MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.media import audio, transcoder
from infermux.media.arrays import duration_seconds, samples
from tests.media.support import load, picture, refusal, sound, untouched


def pitch(values, rate=16000):
    return np.abs(np.fft.rfft(values)).argmax() * rate / len(values)


def silence(rate, count):
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((1, 2, rate, 0, "NONE", ""))
        output.writeframes(bytes(2 * count))
    return file.getvalue()


@pytest.mark.parametrize(
    "recipe",
    [
        ("wav", "pcm_s16le", 16000, "mono"),
        ("wav", "pcm_s24le", 96000, "7.1"),
        ("wav", "pcm_f32le", 44100, "stereo"),
        ("wav", "pcm_u8", 11025, "mono"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "adpcm_ms", 22050, "stereo"),
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("flac", "flac", 48000, "5.1"),
        ("ogg", "libopus", 48000, "stereo"),
        ("ogg", "vorbis", 44100, "stereo"),
        ("ipod", "aac", 44100, "stereo"),
        ("ipod", "alac", 44100, "mono"),
        ("adts", "aac", 44100, "stereo"),
        ("webm", "libopus", 48000, "stereo"),
    ],
    ids=str,
)
def test_formats(recipe):
    media = load(sound(*recipe), "audio", audio_duration=0.5)
    with wave.open(io.BytesIO(media.data)) as file:
        assert (media.mime, *file.getparams()[:3]) == ("audio/wav", 1, 2, 16000)
    values = samples(media)
    assert len(media.data) == 44 + 2 * len(values)
    assert duration_seconds(media) == pytest.approx(0.5, abs=0.07)
    assert pitch(values) == pytest.approx(440, abs=4)
    assert values[2000:6000].std() == pytest.approx(0.5 / 2**0.5, rel=0.15)


def test_clean_audio_is_unchanged_and_can_be_resampled():
    media = load(sound(), "audio")
    assert load(media.data, "audio") == media
    for rate in (8000, 16000, 24000):
        values = samples(media, rate)
        assert (values.dtype, values.shape, pitch(values, rate)) == (np.float32, (rate // 2,), 440)
    assert len(samples(load(silence(16000, 1), "audio"), 8000)) <= 1


@pytest.mark.slow
def test_recordings_that_are_streamed_joined_or_cut_short():
    joined = sound("mp3", "libmp3lame", 44100) + sound("mp3", "libmp3lame", 32000, "mono")
    wav = silence(16000, 8000)
    for data, length in (
        (sound("webm", "libopus", live="1"), 0.5),
        (sound("mp4", "aac", movflags="frag_keyframe+empty_moov"), 0.5),
        (wav[:40] + b"\xff" * 4 + wav[44:], 0.5),
        (wav[:8045], 0.25),
        (joined, 1),
    ):
        assert duration_seconds(load(data, "audio", audio_duration=2)) == pytest.approx(
            length, abs=0.15
        )


def test_a_declared_length_is_refused_before_decoding(monkeypatch):
    data = sound("flac", "flac", 8000, seconds=3)
    monkeypatch.setattr(av, "AudioResampler", lambda *_: pytest.fail("it was decoded"))
    with pytest.raises(transcoder.TooLong):
        next(transcoder.transcode(data, 1))


def test_a_header_cannot_make_the_decoder_fill_memory():
    data, count = bytearray(sound("ipod", "aac")), 50_000_000
    struct.pack_into(">II", data, data.rindex(b"stsz") + 8, 1, count)
    struct.pack_into(">I", data, data.rindex(b"stsc") + 16, count)
    struct.pack_into(">II", data, data.rindex(b"stts") + 12, count, 2)
    refusal((MediaInvalid, RequestTooLarge), bytes(data), "audio")
    # From a small parent, since a child's peak starts at the size of the process that forked it.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", measure, sys.executable, "-P", transcoder.__file__, "3600"]
    kibibytes = subprocess.run(command, input=data, capture_output=True, check=True).stdout
    assert int(kibibytes) * 1024 < 2 * transcoder.MEMORY_BYTES


@pytest.mark.slow
def test_a_hidden_length_is_refused_while_decoding():
    flac = sound("flac", "flac", 8000, seconds=3)
    lying = flac[:22] + (1).to_bytes(4) + flac[26:]
    for data in (lying, sound("webm", "libopus", seconds=2, live="1"), silence(1000, 3000)):
        assert "limits.audio_duration" in refusal(RequestTooLarge, data, "audio", audio_duration=1)
    keys = {"audio_duration": float("inf"), "media_decoded": 32000}
    assert "limits.media_decoded" in refusal(RequestTooLarge, lying, "audio", **keys)


def test_an_abandoned_decode_stops():
    (abandoned := threading.Event()).set()
    with pytest.raises(MediaInvalid):
        audio.decode(sound(), MediaLimits(), abandoned)


@pytest.mark.slow
def test_what_is_not_supported_audio():
    others = (sound("au", "pcm_s16be"), sound("matroska", "ac3"), picture(), b"text")
    for data in (*others, silence(16000, 0), silence(1, 1000)):
        refusal(MediaInvalid, data, "audio")


PLAYLISTS = {
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
    "concat": "ffconcat version 1.0\nfile '{target}'\n",
    "dash": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static"><Period>'
    '<AdaptationSet mimeType="audio/mp4"><Representation id="1"><BaseURL>{target}</BaseURL>'
    "</Representation></AdaptationSet></Period></MPD>",
}


@pytest.mark.parametrize("kind", PLAYLISTS)
def test_a_playlist_opens_nothing(kind, tmp_path, monkeypatch):
    (file := tmp_path / "a.mp3").write_bytes(sound("mp3", "libmp3lame"))
    monkeypatch.chdir(tmp_path)
    with untouched() as port:
        link = f"http://127.0.0.1:{port}/a.mp3"
        refusal(MediaInvalid, PLAYLISTS[kind].format(target=link).encode(), "audio")
        for target in (link, file.as_uri(), file, file.name):
            with pytest.raises(av.FFmpegError):
                next(transcoder.transcode(PLAYLISTS[kind].format(target=target).encode(), 9))


@pytest.mark.parametrize("kept", ["format_whitelist", "protocol_whitelist"])
def test_either_guard_alone_keeps_a_file_closed(kept, tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(sound())
    monkeypatch.chdir(tmp_path)
    script = PLAYLISTS["concat"].format(target="a.wav").encode()
    monkeypatch.setattr(transcoder, "_OPTIONS", {kept: transcoder._OPTIONS[kept]})
    with pytest.raises(av.FFmpegError):
        next(transcoder.transcode(script, 9))
    monkeypatch.setattr(transcoder, "_OPTIONS", {})
    assert list(transcoder.transcode(script, 9)), "without a guard, the script should have worked"
