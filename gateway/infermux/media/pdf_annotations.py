"""What has been filled in or noted on a page of a PDF, which its own text may not show."""

from collections.abc import Callable
from typing import Any

from pypdfium2 import raw

# These have a reader's words in `Contents`. A link has only a description there.
_NOT_COMMENTS = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)


def annotations(document: Any, page: Any) -> list[str]:
    """A line for each form field that has a value, and for each comment."""
    lines = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_WIDGET:
            lines.append(_field(document.formenv, annotation))
        elif kind not in _NOT_COMMENTS:
            words = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
            lines.append(words and f"[Comment] {words}")
        raw.FPDFPage_CloseAnnot(annotation)
    return list(dict.fromkeys(filter(None, lines)))


def _field(form: Any, widget: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget) if form else -1
    if kind < 0:
        # The document does not list it among its fields.
        name, value = (_string(raw.FPDFAnnot_GetStringValue, widget, key) for key in (b"T", b"V"))
        return value and f"[Form field] {name}: {value}"
    name = _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
    if label := _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget):
        name = f"{name} ({label})"
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    if kind == raw.FPDF_FORMFIELD_CHECKBOX:
        is_ticked = raw.FPDFAnnot_IsChecked(form, widget) or value not in ("", "Off")
        value = f"ticked ({value or 'Yes'})" if is_ticked else "not ticked"
    elif kind == raw.FPDF_FORMFIELD_RADIOBUTTON and value == "Off":
        value = ""
    elif kind in (raw.FPDF_FORMFIELD_LISTBOX, raw.FPDF_FORMFIELD_COMBOBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = (at for at in options if raw.FPDFAnnot_IsOptionSelected(form, widget, at))
        value = (
            ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, at) for at in chosen)
            or value
        )
    return value and f"[Form field] {name}: {value}"


def _string(function: Callable[..., int], *arguments: object) -> str:
    """PDFium gives a string's size when it is called with no buffer."""
    size = function(*arguments, None, 0)
    function(*arguments, buffer := (raw.FPDF_WCHAR * (size // 2))(), size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").replace("\r", "\n").strip()
