"""The program that reads a PDF: its text, and an image of each page that has none."""

import io
import sys
from typing import Any

import pypdfium2 as pdfium
from msgspec import structs

from infermux.core.errors import MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.core.request import Media, Text
from infermux.media import child
from infermux.media.cache import Extracted
from infermux.media.settings import check_decoded, check_items

# About 140 dots to the inch on A4, at which small print can be read.
LONGEST_SIDE = 1600
# A scan often has a page number or a scanner's name as text.
_FEW_CHARACTERS = 40
# PDFium's line ends, and its marks for a hyphen that only breaks a line.
_PLAIN = str.maketrans("", "", "\r\x00\x02\ufffe")


def read(data: bytes, limits: MediaLimits) -> Extracted:
    document = _opened(data)
    if (count := len(document)) > limits.document_pages:
        raise RequestTooLarge(
            f"the PDF has {count:,} pages, and at most {limits.document_pages:,} are allowed.",
            "Split it, or raise `limits.document_pages`.",
        )
    pages = [_text_of(document, index) for index in range(count)]
    check_items(sum(drawn for _, drawn in pages), limits, "the PDF's scanned pages come to")
    has_text = any(text and not drawn for text, drawn in pages)
    parts: list[Text | Media] = []
    size = 0
    for index, (text, drawn) in enumerate(pages):
        said = f"[Page {index + 1} of {count}]\n{text}".rstrip()
        if parts and isinstance(last := parts[-1], Text):
            said = f"{last.text}\n\n{said}"
            parts.pop()
        parts.append(Text(said))
        size += len(text)
        if drawn:
            image, pixels = _drawn(document[index], limits)
            parts.append(structs.replace(image, taken_from="page" if has_text else "scan"))
            size += 3 * pixels
        check_decoded(size, limits)
    return Extracted(tuple(parts), size)


def _opened(data: bytes) -> Any:
    try:
        return pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise MediaInvalid("the PDF is encrypted.", "Save it without a password.") from None
        raise MediaInvalid("the PDF is damaged or has no pages.", "Save it again.") from None


def _text_of(document: Any, index: int) -> tuple[str, bool]:
    """A page's text, and whether what it shows is rather in a picture."""
    page = document[index]
    if pdfium.raw.FPDFPage_GetAnnotCount(page):
        # What was typed into a form is not part of the page until then.
        pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
        page.close()
        page = document[index]
    text = page.get_textpage().get_text_bounded(errors="replace").translate(_PLAIN).strip()
    pictures = [pdfium.raw.FPDF_PAGEOBJ_IMAGE, *([] if text else [pdfium.raw.FPDF_PAGEOBJ_PATH])]
    drawn = len(text) < _FEW_CHARACTERS and next(page.get_objects(pictures), None) is not None
    page.close()
    return text, drawn


def _drawn(page: Any, limits: MediaLimits) -> tuple[Media, int]:
    width, height = page.get_size()
    scale = min(LONGEST_SIDE / max(width, height), (limits.image_pixels / width / height) ** 0.5)
    image, file = page.render(scale).to_pil().convert("RGB"), io.BytesIO()
    page.close()
    image.save(file, "JPEG", quality=90)
    return Media("image", file.getvalue(), "image/jpeg"), image.width * image.height


if __name__ == "__main__":
    sys.exit(child.serve(read))
