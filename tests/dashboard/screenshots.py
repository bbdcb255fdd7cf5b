"""Pictures of the dashboard, on scripted engines and made-up cards, for the README and for review.

python -m tests.dashboard.screenshots FOLDER [SECONDS OF TRAFFIC]
"""

import math
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import structs

from infermux.observability.logs import configure_logging
from infermux.sdk import Device, EngineFailed, ReasoningDelta
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway
from tests.dashboard.browser import chromium, dashboard
from tests.support import EVERYTHING, picture

GIB = 2**30
KEY = "for-the-pictures"
ANSWER = "It is one flat colour, a medium steel blue.\n\nIn CSS, that is `steelblue`, or #4682b4."
CARD = Device(id="cuda:0", name="Scripted card", memory=24 * GIB)
DEVICES = (
    Device(id="cpu", name="Scripted CPU", memory=64 * GIB, cores=16, utilization=0.12),
    structs.replace(CARD, utilization=0.87, temperature=68, power=312),
    structs.replace(CARD, id="cuda:1", utilization=0.41, temperature=54, power=166),
)
SCREENS = {
    "light": {"viewport": {"width": 1280, "height": 900}, "device_scale_factor": 1.5},
    "dark": {"viewport": {"width": 1280, "height": 900}, "color_scheme": "dark"},
    "phone": {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True},
}


def script(request):
    if len(request.messages[-1].parts) > 1:
        return [ReasoningDelta("The image has no shapes in it, so I will name its colour."), ANSWER]
    steps = [random.uniform(0.1, 0.6), *["word "] * 3]
    steps += [0.05, "a ", "few ", "more "] * random.randint(15, 60)
    return steps + [EngineFailed("It was scripted to fail.")] * (random.random() < 0.015)


def config():
    def variant(engine, device, size, context="32k", **more):
        sizes = {"memory": f"{size}GiB", "context": context}
        return {"engine": engine, "devices": [device], **sizes, **more}

    gemma = [variant("vllm", "cuda:0", 14, slots=16), variant("openvino", "cpu", 6)]
    gemma[1]["modalities"] = ["image"]
    plain = {"modalities": ["text"]}
    models = {
        "gemma-4-e4b": {"variants": gemma},
        "qwen3-coder": variant("llamacpp", "cuda:1", 17, "64k", pinned=True, **plain),
        "gemma-4-e2b": variant("llamacpp", "cuda:0", 4.5),
        "qwen3-8b": variant("openvino", "cpu", 9, **plain),
    }
    return {"models": models, "server": {"admin_keys": [{"name": "admin", "key": KEY}]}}


def traffic(gateway, client, done):
    while not done.wait(random.uniform(0, 2) + client * (1 + math.sin(time.monotonic() / 40))):
        (model,) = random.choices(list(config()["models"]), (5, 3, 2, 1))
        gateway.chat("word " * random.randint(200, 3000), model=model)


def photograph(page, folder, screen):
    def take(name):
        page.wait_for_timeout(2500)
        page.screenshot(path=folder / f"{name}-{screen}.png", full_page=True)

    page.get_by_label("Admin key").fill(KEY)
    take("sign-in")
    page.keyboard.press("Enter")
    page.locator("#latest summary").first.wait_for()
    take("overview")
    models = page.locator("#models").bounding_box()
    top = {"x": 0, "y": 0, "width": page.viewport_size["width"]}
    top["height"] = models["y"] + models["height"] + 20
    page.screenshot(path=folder / f"readme-{screen}.png", full_page=True, clip=top)
    page.get_by_role("link", name="Requests").click()
    page.locator("#request-list summary").first.wait_for()
    page.locator("#request-pause").check()
    page.locator("#request-list summary").nth(1).click()
    page.screenshot(path=folder / f"requests-{screen}.png")
    page.get_by_role("link", name="Playground").click()
    image = {"name": "swatch.png", "mimeType": "image/png"}
    page.locator("#files").set_input_files(image | {"buffer": picture("steelblue", (240, 140))})
    page.get_by_label("Message").fill("What is in this picture?")
    page.keyboard.press("Enter")
    take("playground")
    page.get_by_role("link", name="Logs").click()
    take("logs")


def main(folder, seconds=600):
    configure_logging(quiet=True)
    common = {"loading": [1.5], "device_kinds": ("cuda", "cpu")}
    common["capabilities"] = structs.replace(EVERYTHING, context=2**17)
    plugins = [ScriptedEngine(script, name=n, **common) for n in ("vllm", "llamacpp", "openvino")]
    done = threading.Event()
    with (
        run_gateway(config(), [*plugins, ScriptedProbe(*DEVICES)], installed=False) as gateway,
        ThreadPoolExecutor(8) as pool,
    ):
        gateway.http.headers["authorization"] = f"Bearer {KEY}"
        try:
            for client in range(8):
                pool.submit(traffic, gateway, client, done)
            time.sleep(float(seconds))
            with chromium() as browser:
                for screen, options in SCREENS.items():
                    with dashboard(browser, gateway, **options) as page:
                        photograph(page, Path(folder), screen)
        finally:
            done.set()


if __name__ == "__main__":
    main(*sys.argv[1:])
