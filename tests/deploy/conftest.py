import shutil

import pytest

from tests.assets import run
from tests.deploy.support import DEPLOY


@pytest.fixture(scope="session")
def deploy(tmp_path_factory):
    """A copy of deploy/, with keys of its own."""
    copy = tmp_path_factory.mktemp("checkout") / "deploy"
    shutil.copytree(DEPLOY, copy, ignore=shutil.ignore_patterns(".env"))
    run(copy / "make-keys")
    return copy


@pytest.fixture(scope="session")
def keys(deploy):
    return dict(line.split("=") for line in (deploy / ".env").read_text().splitlines())
