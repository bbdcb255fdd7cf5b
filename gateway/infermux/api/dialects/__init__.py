"""Each client API's requests and replies, to and from the core's types."""

from typing import Any

Json = dict[str, Any]
