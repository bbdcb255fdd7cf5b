"""The child program that extracts a PDF's text, its form values, and images of scanned pages."""

import io
import sys
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from msgspec import structs

from infermux.core.errors import MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.core.request import Media, Text
from infermux.media import child
from infermux.media.cache import Decoded
from infermux.media.pdf_annotations import annotations
from infermux.media.settings import check_decoded, check_items

# The longer side of a rendered page: about 140 dpi on A4, at which small print can be read.
_MAX_SIDE_PIXELS = 1600
# Less text does not make a text page: a scan often has a page number or a scanner's name.
_MIN_TEXT_CHARACTERS = 40
# Removes PDFium's carriage returns, and its marks for a hyphen that only breaks a line.
_STRIP_MARKS = str.maketrans("", "", "\r\x00\x02\ufffe")
# A page that images mostly cover is a scan too, unless it has more text than any stamp has.
_MIN_SCAN_COVERAGE = 0.5
_MAX_STAMP_CHARACTERS = 1000
# Images that cover less of a page than this are taken for logos.
_MIN_FIGURE_COVERAGE = 0.05


class _Page(NamedTuple):
    text: str
    # Whether there is enough text to read the page by.
    has_text: bool
    # Whether the page's content is mainly a scan or a drawing.
    is_picture: bool
    has_figures: bool


def read(data: bytes, limits: MediaLimits) -> Decoded:
    document = _open(data)
    if (count := len(document)) > limits.document_pages:
        raise RequestTooLarge(
            f"the PDF has {count:,} pages, and at most {limits.document_pages:,} are allowed.",
            "Split it, or raise `limits.document_pages`.",
        )
    pages = [_read_page(document, index) for index in range(count)]
    scans = [at for at, page in enumerate(pages) if page.is_picture and not page.has_text]
    check_items(len(scans), limits, "the PDF's scanned pages come to")
    # These pages can be read without their images, so they get only what is left of the limit.
    stamped = [at for at, page in enumerate(pages) if page.is_picture and page.has_text]
    to_render = {*scans, *stamped[: limits.media_items - len(scans)]}
    has_text = any(page.text and (page.has_text or not page.is_picture) for page in pages)
    parts: list[Text | Media] = []
    total_bytes = 0
    for index, text in enumerate(page.text for page in pages):
        section = f"[Page {index + 1} of {count}]\n{text}".rstrip()
        if parts and isinstance(last := parts[-1], Text):
            section = f"{last.text}\n\n{section}"
            parts.pop()
        parts.append(Text(section))
        total_bytes += len(text)
        if index in to_render:
            image, pixels = _render_page(document[index], limits)
            parts.append(structs.replace(image, taken_from="page" if has_text else "scan"))
            total_bytes += 3 * pixels
        check_decoded(total_bytes, limits)
    loses_figures = any(page.has_figures for at, page in enumerate(pages) if at not in to_render)
    return Decoded(tuple(parts), total_bytes, ("pdf_images",) if loses_figures else ())


def _open(data: bytes) -> Any:
    try:
        document = pdfium.PdfDocument(data)
        document.init_forms()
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
        # The text of a stamp or a text box is not part of the page until the page is flattened.
        pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
        page.close()
        page = document[index]
    body = page.get_textpage().get_text_bounded(errors="replace").translate(_STRIP_MARKS).strip()
    text, coverage = "\n".join([body, *notes]).strip(), _image_coverage(page)
    pictures = [pdfium.raw.FPDF_PAGEOBJ_IMAGE, *([] if text else [pdfium.raw.FPDF_PAGEOBJ_PATH])]
    has_text = len(text) >= _MIN_TEXT_CHARACTERS
    is_picture = not has_text and next(page.get_objects(pictures), None) is not None
    is_picture |= coverage >= _MIN_SCAN_COVERAGE and len(body) < _MAX_STAMP_CHARACTERS
    page.close()
    return _Page(text, has_text, is_picture, coverage >= _MIN_FIGURE_COVERAGE)


def _image_coverage(page: Any) -> float:
    """Return the fraction of the page that images cover. A scanner may cut a page into strips."""
    area = 0.0
    for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
        # An image is a unit square, scaled by its own matrix and those of the enclosing forms.
        scale, inner = 1.0, image
        while inner is not None:
            a, b, c, d, _, _ = inner.get_matrix().get()
            scale, inner = scale * abs(a * d - b * c), inner.container
        area += scale
    width, height = page.get_size()
    return float(area / (width * height or 1))


def _render_page(page: Any, limits: MediaLimits) -> tuple[Media, int]:
    width, height = page.get_size()
    max_scale = (limits.image_pixels / width / height) ** 0.5
    scale = min(_MAX_SIDE_PIXELS / max(width, height), max_scale)
    image, file = page.render(scale).to_pil().convert("RGB"), io.BytesIO()
    page.close()
    image.save(file, "JPEG", quality=90)
    return Media("image", file.getvalue(), "image/jpeg"), image.width * image.height


if __name__ == "__main__":
    sys.exit(child.serve(read))
