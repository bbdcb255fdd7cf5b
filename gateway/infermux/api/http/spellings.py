"""The paths that a client asks for when its base URL has too little in it, or too much."""

from collections.abc import Iterable


def misspellings(paths: Iterable[str]) -> dict[str, str]:
    """Each with the one route that it can mean."""
    routes, found = set(paths), dict[str, str]()
    for path in routes:
        short = path.removeprefix("/v1")
        bases = ("", "/v1/v1", "/v1/chat/completions") if short != path else ("/v1",)
        found |= {base + short: path for base in bases}
        found[f"{path}{short}"] = found[f"{path}{path}"] = path
    return {wrong: path for wrong, path in found.items() if wrong not in routes}
