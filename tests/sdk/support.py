import sys

from tests import assets


def install(project, site):
    """Install a plugin into a folder for PYTHONPATH, as pip would for a user."""
    alone = ("--no-deps", "--no-index", "--no-build-isolation")
    assets.run(sys.executable, "-m", "pip", "install", *alone, "--target", site, project)
    return {"PYTHONPATH": str(site)}
