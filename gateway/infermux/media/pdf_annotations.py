"""Reads the form values and comments on a PDF page, which the page's own text may not show."""

from collections.abc import Callable
from typing import Any

from pypdfium2 import raw

# Other annotations have a reader's comment in `Contents`. A link has only a description there.
_NOT_COMMENTS = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)


def annotations(document: Any, page: Any) -> list[str]:
    """Return a line for each form field that has a value, and for each comment."""
    lines = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_WIDGET:
            lines.append(_describe_field(document.formenv, annotation))
        elif kind not in _NOT_COMMENTS:
            words = _get_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
            lines.append(words and f"[Comment] {words}")
        raw.FPDFPage_CloseAnnot(annotation)
    return list(dict.fromkeys(filter(None, lines)))


def _describe_field(form: Any, widget: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget) if form else -1
    if kind < 0:
        # The document's form does not list this widget among its fields.
        name = _get_string(raw.FPDFAnnot_GetStringValue, widget, b"T")
        value = _get_string(raw.FPDFAnnot_GetStringValue, widget, b"V")
        return value and f"[Form field] {name}: {value}"
    name = _get_string(raw.FPDFAnnot_GetFormFieldName, form, widget)
    if label := _get_string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget):
        name = f"{name} ({label})"
    value = _get_string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    if kind == raw.FPDF_FORMFIELD_CHECKBOX:
        is_ticked = raw.FPDFAnnot_IsChecked(form, widget) or value not in ("", "Off")
        value = f"ticked ({value or 'Yes'})" if is_ticked else "not ticked"
    elif kind == raw.FPDF_FORMFIELD_RADIOBUTTON and value == "Off":
        value = ""
    elif kind in (raw.FPDF_FORMFIELD_LISTBOX, raw.FPDF_FORMFIELD_COMBOBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = (at for at in options if raw.FPDFAnnot_IsOptionSelected(form, widget, at))
        labels = (_get_string(raw.FPDFAnnot_GetOptionLabel, form, widget, at) for at in chosen)
        value = ", ".join(labels) or value
    return value and f"[Form field] {name}: {value}"


def _get_string(function: Callable[..., int], *arguments: object) -> str:
    """Call a PDFium string getter twice: with no buffer for the size, and then for the text."""
    size = function(*arguments, None, 0)
    buffer = (raw.FPDF_WCHAR * (size // 2))()
    function(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").replace("\r", "\n").strip()
