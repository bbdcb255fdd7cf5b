"""Bar charts as SVG, side by side, legible on a light page or a dark one."""

from html import escape

from benchmarks.tables import figure

LABELS, PANEL, BAR, ROW, TOP = 160, 240, 180, 26, 44
OURS, THEIRS, INK = "#2f81f7", "#9aa4af", "#76808b"


def bar_chart(rows, columns):
    def text(x, y, words, more=""):
        return f'<text x="{x:.0f}" y="{y}" fill="{INK}"{more}>{escape(words)}</text>'

    parts = [text(0, TOP + ROW * at + 14, name) for at, name in enumerate(rows)]
    for panel, column in enumerate(columns):
        left, largest = LABELS + PANEL * panel, max(row[column] for row in rows.values())
        better = "less is better" if column.endswith(", s") else "more is better"
        parts += [text(left, 14, column, ' font-weight="bold"'), text(left, 31, better)]
        for at, (name, row) in enumerate(rows.items()):
            top, width = TOP + ROW * at, max(BAR * row[column] / largest, 1)
            colour = OURS if name.startswith("infermux") else THEIRS
            parts.append(
                f'<rect x="{left}" y="{top}" width="{width:.0f}" height="18" fill="{colour}"/>'
            )
            parts.append(text(left + width + 6, top + 14, figure(row[column])))
    size = f"{LABELS + PANEL * len(columns)} {TOP + ROW * len(rows)}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" '
    return "\n".join([head + 'font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])
