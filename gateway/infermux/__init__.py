"""One endpoint in front of every local inference engine."""

from importlib.metadata import version

__version__ = version("infermux")
