"""Generated PDFs and videos."""

import io

import av
from PIL import Image

BLANK, SCAN, FORM = "", "<scan>", "<form>"
_LOCK = f"/Encrypt <</Filter/Standard/V 1/R 2/P -4/O <{'ab' * 32}>/U <{'cd' * 32}>>>/ID[<00><00>]"
_FONTS = "/Resources<</Font<</F<</Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>>>"


def pdf(*pages, locked=False, side=200):
    """A page is its text, or has a red picture or a form that was filled in."""

    def stream(text, facts=""):
        return f"<<{facts}/Length {len(text)}>>stream\n{text}\nendstream"

    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    objects.append(
        stream("BT /F 9 Tf 2 2 Td (Typed in) Tj ET", f"/Subtype/Form/BBox[0 0 90 20]{_FONTS}")
    )
    for page in pages:
        field = "/Annots[<</Subtype/Widget/FT/Tx/Rect[0 0 90 20]/AP<</N 3 0 R>>>>]" * (page == FORM)
        box, content = f"/MediaBox[0 0 {side} {side}]", f"/Contents {len(objects) + 2} 0 R"
        objects.append(f"<</Type/Page/Parent 2 0 R{box}{_FONTS}{content}{field}>>")
        drawn = f"{side} 0 0 {side} 0 0 cm BI /W 1/H 1/BPC 8/CS/RGB/F/AHx ID ff0000> EI"
        written = "" if page == FORM else f"BT /F 5 Tf 10 100 Td ({page}) Tj ET"
        objects.append(stream(drawn if page == SCAN else written))
    return _pdf_file(objects, locked=locked)


def pdf_of(content, annotations=()):
    """One page, which draws `content` and has these annotations, its widgets as a form."""
    listed = " ".join(f"{5 + at} 0 R" for at in range(len(annotations)))
    fields = " ".join(f"{5 + at} 0 R" for at, one in enumerate(annotations) if "Widget" in one)
    page = f"/MediaBox[0 0 200 200]{_FONTS}/Contents 4 0 R/Annots[{listed}]"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{fields}]>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R{page}>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
    ]
    return _pdf_file([*objects, *(f"<</Type/Annot{one}>>" for one in annotations)])


def _pdf_file(objects, *, locked=False):
    file, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer<</Size {size}/Root 1 0 R{_LOCK * locked}>>\nstartxref\n{len(file)}\n%%EOF\n"
    return f"{file}xref\n0 {size}\n{table}{trailer}".encode("latin-1")


def video(*colours, container="mp4", codec="libx264", size=(96, 64), rotation=0, **options):
    """A second of each colour."""
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=options) as output:
        stream = output.add_stream(codec, 10, {"g": "25"})
        stream.width, stream.height = size
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for colour in colours:
            for _ in range(10):
                output.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", size, colour))))
        output.mux(stream.encode(None))
    return file.getvalue()
