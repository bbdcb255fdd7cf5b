"""A tiny Stable Diffusion. Its weights are random, so its images are noise."""

import base64
import io

import openai
import pytest
from PIL import Image

from infermux.testing import run_gateway, wait_until
from tests import assets
from tests.catalog.test_repositories import resolve
from tests.runtime.test_supervisor import TOY
from tests.support import error_of, launcher, openai_client, raw_post

PATH = "/v1/images/generations"


@pytest.fixture(scope="module")
def gateway():
    model = {"source": str(assets.tiny_diffusion_ir())}
    limits = {"image_steps": 1000, "images": 10_000}
    with run_gateway(
        {"models": {"m": model, "cuts": model | {"truncate": True}}, "limits": limits}
    ) as g:
        yield g


def draw(gateway, prompt="a cat", model="m", n=1, size="96x64", **more):
    with openai_client(gateway) as client:
        reply = client.images.generate(model=model, prompt=prompt, n=n, size=size, extra_body=more)
    return [base64.b64decode(item.b64_json) for item in reply.data]


def test_a_png_of_the_asked_size_that_is_the_same_for_the_same_seed(gateway):
    first, second = draw(gateway, n=2, seed=7)
    with Image.open(io.BytesIO(first)) as image:
        assert (image.format, image.size) == ("PNG", (96, 64))
    assert first != second
    assert draw(gateway, seed=7) + draw(gateway, seed=8) == [first, second]
    changes = {"prompt": "a dog"}, {"steps": 3}, {"guidance_scale": 2}, {"negative_prompt": "fur"}
    assert all(draw(gateway, seed=7, **change) != [first] for change in changes)
    assert draw(gateway) != draw(gateway)


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"size": "100x64"}, "divisible by 8"),
        ({"negative_prompt": "fur", "guidance_scale": 1}, "`negative_prompt`"),
        ({"prompt": "a cat " * 40}, "`truncate = true`"),
    ],
)
def test_what_the_model_cannot_take(gateway, fields, says):
    with pytest.raises(openai.BadRequestError, match=says):
        draw(gateway, **fields)


def test_a_long_prompt_is_cut_if_the_config_says_so(gateway):
    assert draw(gateway, "a cat " * 40, "cuts")


def test_leaving_stops_it(gateway):
    body = {"model": "m", "prompt": "a cat", "n": 10_000, "steps": 900, "size": "256x256"}
    with raw_post(gateway, body, PATH):
        wait_until(lambda: gateway.metric("requests_running"))
    wait_until(lambda: not gateway.metric("requests_running"))
    assert draw(gateway)


def test_a_pipeline_that_has_not_been_exported():
    source = str(assets.tiny_diffusion_ir().with_name("source"))
    with run_gateway({"models": {"m": {"source": source}}}) as gateway:
        response = gateway.http.post(PATH, json={"prompt": "a cat"})
    assert "optimum-cli export openvino" in error_of(response, 400, "invalid_model")


def test_openvino_goes_before_an_installed_ovms(tmp_path, monkeypatch):
    launcher(tmp_path / "ovms", *TOY)
    monkeypatch.setenv("PATH", str(tmp_path))
    source = assets.tiny_diffusion_ir()
    assert [resolve(source, **keys).engine for keys in ({"engine": "ovms"}, {})] == [
        "ovms",
        "openvino",
    ]
