"""Fill-in-the-middle: each family's tokens, and the prompt that they make."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from infermux.core.request import Infill

# Each family's tokens for the prefix, the suffix and the middle, and those that may begin a file.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", ("<|file_sep|>", "<|file_separator|>")),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<file_sep>",)),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ()),
    (
        "<\uff5cfim\u2581begin\uff5c>",
        "<\uff5cfim\u2581hole\uff5c>",
        "<\uff5cfim\u2581end\uff5c>",
        (),
    ),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", ()),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", ()),
    ("<PRE>", "<SUF>", "<MID>", ()),
)
# Codestral takes the suffix first, and has no middle token: it continues from the prefix.
_SUFFIX_FIRST = ("[PREFIX]", "[SUFFIX]")
# Having filled the gap, a model may write one of these and go on to another file.
_ENDS = (
    *("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>", "<file_sep>"),
    *("<|endoftext|>", "\u2581<EOT>"),
)
_NAMES = (name for *three, files in _FAMILIES for name in (*three, *files))
INFILL_MARKERS = tuple(dict.fromkeys((*_NAMES, *_SUFFIX_FIRST, *_ENDS)))


class InfillTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int | None = None
    file: int | None = None
    # The id and text of each token that ends the reply.
    ends: tuple[tuple[int, str], ...] = ()

    @classmethod
    def among(cls, ids: Mapping[str, int]) -> "InfillTokens | None":
        """Find a family's tokens, given the id of each marker that a vocabulary has."""
        ends = tuple((ids[name], name.replace("\u2581", " ")) for name in _ENDS if name in ids)
        for prefix, suffix, middle, files in _FAMILIES:
            if {prefix, suffix, middle} <= ids.keys():
                file = next((ids[name] for name in files if name in ids), None)
                return cls(ids[prefix], ids[suffix], ids[middle], file, ends)
        prefix, suffix = _SUFFIX_FIRST
        return cls(ids[prefix], ids[suffix]) if {prefix, suffix} <= ids.keys() else None

    def layout(self, infill: Infill, begun: str) -> list[int | str]:
        """Return the prompt as token ids and texts. `begun` is the start of the middle.

        What changes least between keystrokes comes first, so that it stays in the KV cache.
        """
        files: list[int | str] = []
        for name, text in infill.files:
            files += [f"{name}\n{text}\n"] if self.file is None else [self.file, f"{name}\n{text}"]
        if files and self.file is not None:
            files += [self.file, "file\n"]
        before = infill.prefix + begun
        if self.middle is None:
            return [*files, self.suffix, infill.suffix, self.prefix, before]
        return [*files, self.prefix, before, self.suffix, infill.suffix, self.middle]


def flatten_layout(layout: Iterable[int | str], encoded: Sequence[Sequence[int]]) -> list[int]:
    """Flatten a layout to token ids. `encoded` has the tokens of each of its texts, in order."""
    texts = iter(encoded)
    return [t for part in layout for t in ([part] if isinstance(part, int) else next(texts))]
