from pathlib import Path

import pytest

RELEASES = sorted((Path(__file__).parent / "releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that record.py wrote for a release."""
    return request.param


@pytest.fixture(params=[r for r in RELEASES if r.name != "db3702e"], ids=lambda folder: folder.name)
def later_release(request):
    """For a format that the first release did not have."""
    return request.param


@pytest.fixture(params=[r for r in RELEASES if (r / "state.sqlite").exists()], ids=lambda f: f.name)
def release_with_database(request):
    """For a format that 0.3.0 added."""
    return request.param
