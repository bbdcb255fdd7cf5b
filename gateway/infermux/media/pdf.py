"""The program that reads a PDF: its text, its form's values, and an image of each scanned page."""

import io
import sys
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from msgspec import structs

from infermux.core.errors import MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.core.request import Media, Text
from infermux.media import child
from infermux.media.cache import Extracted
from infermux.media.pdf_annotations import annotations
from infermux.media.settings import check_decoded, check_items

# About 140 dots to the inch on A4, at which small print can be read.
LONGEST_SIDE = 1600
# A scan often has a page number or a scanner's name as text.
_FEW_CHARACTERS = 40
# PDFium's line ends, and its marks for a hyphen that only breaks a line.
_PLAIN = str.maketrans("", "", "\r\x00\x02\ufffe")
# A page that images mostly cover is a scan too, unless it has more text than any stamp has.
_SCAN_SHARE, _STAMP_CHARACTERS = 0.5, 1000
# An image that covers less of its page is taken for a logo.
_FIGURE_SHARE = 0.05


class _Page(NamedTuple):
    text: str
    # Whether that is enough to read it by, and whether what it shows is rather in a picture.
    has_text: bool
    is_picture: bool
    has_figures: bool


def read(data: bytes, limits: MediaLimits) -> Extracted:
    document = _opened(data)
    if (count := len(document)) > limits.document_pages:
        raise RequestTooLarge(
            f"the PDF has {count:,} pages, and at most {limits.document_pages:,} are allowed.",
            "Split it, or raise `limits.document_pages`.",
        )
    pages = [_read_page(document, index) for index in range(count)]
    bare = [at for at, page in enumerate(pages) if page.is_picture and not page.has_text]
    check_items(len(bare), limits, "the PDF's scanned pages come to")
    # These can be read without their images, so they get only the places that are left.
    stamped = [at for at, page in enumerate(pages) if page.is_picture and page.has_text]
    to_draw = {*bare, *stamped[: limits.media_items - len(bare)]}
    has_text = any(page.text and (page.has_text or not page.is_picture) for page in pages)
    parts: list[Text | Media] = []
    size = 0
    for index, text in enumerate(page.text for page in pages):
        said = f"[Page {index + 1} of {count}]\n{text}".rstrip()
        if parts and isinstance(last := parts[-1], Text):
            said = f"{last.text}\n\n{said}"
            parts.pop()
        parts.append(Text(said))
        size += len(text)
        if index in to_draw:
            image, pixels = _drawn(document[index], limits)
            parts.append(structs.replace(image, taken_from="page" if has_text else "scan"))
            size += 3 * pixels
        check_decoded(size, limits)
    lacks = any(page.has_figures for at, page in enumerate(pages) if at not in to_draw)
    return Extracted(tuple(parts), size, ("pdf_images",) if lacks else ())


def _opened(data: bytes) -> Any:
    try:
        (document := pdfium.PdfDocument(data)).init_forms()
        return document
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise MediaInvalid("the PDF is encrypted.", "Save it without a password.") from None
        raise MediaInvalid("the PDF is damaged or has no pages.", "Save it again.") from None


def _read_page(document: Any, index: int) -> _Page:
    page = document[index]
    if notes := annotations(document, page):
        notes = ["", *notes]
    if pdfium.raw.FPDFPage_GetAnnotCount(page):
        # What a stamp or a text box shows is not part of the page until then.
        pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
        page.close()
        page = document[index]
    own = page.get_textpage().get_text_bounded(errors="replace").translate(_PLAIN).strip()
    text, covered = "\n".join([own, *notes]).strip(), _share_of_images(page)
    pictures = [pdfium.raw.FPDF_PAGEOBJ_IMAGE, *([] if text else [pdfium.raw.FPDF_PAGEOBJ_PATH])]
    has_text = len(text) >= _FEW_CHARACTERS
    is_picture = not has_text and next(page.get_objects(pictures), None) is not None
    is_picture |= covered >= _SCAN_SHARE and len(own) < _STAMP_CHARACTERS
    page.close()
    return _Page(text, has_text, is_picture, covered >= _FIGURE_SHARE)


def _share_of_images(page: Any) -> float:
    """How much of the page its images cover. A scanner may cut one into strips."""
    area = 0.0
    for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
        # An image is a unit square, under its own matrix and those of the forms that it is in.
        own, inner = 1.0, image
        while inner is not None:
            a, b, c, d, _, _ = inner.get_matrix().get()
            own, inner = own * abs(a * d - b * c), inner.container
        area += own
    width, height = page.get_size()
    return float(area / (width * height or 1))


def _drawn(page: Any, limits: MediaLimits) -> tuple[Media, int]:
    width, height = page.get_size()
    scale = min(LONGEST_SIDE / max(width, height), (limits.image_pixels / width / height) ** 0.5)
    image, file = page.render(scale).to_pil().convert("RGB"), io.BytesIO()
    page.close()
    image.save(file, "JPEG", quality=90)
    return Media("image", file.getvalue(), "image/jpeg"), image.width * image.height


if __name__ == "__main__":
    sys.exit(child.serve(read))
