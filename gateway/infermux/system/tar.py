"""`tarfile`, with the filters that keep an archive inside its folder."""

import tarfile
from typing import TYPE_CHECKING

# Python has them from 3.11.4, and Debian 12 has 3.11.2.
if not TYPE_CHECKING and not hasattr(tarfile, "data_filter"):
    from backports import tarfile

__all__ = ["tarfile"]
