"""Figures as Markdown."""


def figure(value):
    """To three significant digits, or whole."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def print_table(rows):
    """`rows` has each row's figures by column."""
    if rows:
        columns = list(next(iter(rows.values())))
        print(f"\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for name, row in rows.items():
            print(
                f"| {name} | {' | '.join(figure(row[column]) for column in columns)} |", flush=True
            )
