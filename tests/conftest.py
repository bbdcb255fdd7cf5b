import os

import pytest
from hypothesis import settings

from tests import assets

pytest.register_assert_rewrite("infermux.testing", "tests.in_process", "tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Conversions and compiled models are kept between runs, away from the user's own.
os.environ["INFERMUX_HOME"] = str(assets.CACHE / "home")
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ.pop("INFERMUX_CONFIG", None)
