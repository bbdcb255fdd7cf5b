"""The `usage` command."""

import csv
import sys
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import rich_click as click

from infermux.cli import display
from infermux.cli.client import Client, client_options
from infermux.cli.options import json_option

if TYPE_CHECKING:
    from infermux.control_plane.gateway import Gateway

_TOKENS = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
_AMOUNTS = ("requests", *_TOKENS, "seconds", "cost")


@click.command()
@click.option("--since", default="", metavar="D", help="2027-01-31, or 30d. Default: this month.")
@click.option("--by", multiple=True, metavar="WHAT", help="key, model, variant or day. Repeatable.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@client_options
def usage(client: Client, since: str, by: tuple[str, ...], as_csv: bool, as_json: bool) -> None:
    """Show the requests, tokens and cost of each key, model or day."""
    if as_csv and as_json:
        raise click.UsageError("Give only one of --csv and --json.")
    question = {"since": since, "by": ",".join(by)}

    async def locally(gateway: "Gateway") -> object:
        from infermux.control_plane.usage_report import usage_report

        async with gateway.usage.running():
            await gateway.usage.restored.wait()
            return await usage_report(gateway, **question)

    report = client.call(f"usage?{urlencode(question)}", otherwise=locally)
    (display.print_json if as_json else _print_csv if as_csv else _print_table)(report)


def _print_table(report: Any) -> None:
    def amounts(row: Any) -> list[str]:
        counts = (f"{row[name]:,}" for name in ("requests", *_TOKENS))
        return [*counts, f"{row['seconds']:,.0f}", f"{row['cost']:,.4f}"]

    by = report["by"]
    rows = [[*(row[name] or "(no key)" for name in by), *amounts(row)] for row in report["rows"]]
    rows.append(["total", *[" "] * (len(by) - 1), *amounts(report["total"])])
    display.say(f"From {report['since']} to {report['today']}:")
    display.table([*by, *(name.removesuffix("_tokens") for name in _AMOUNTS)], rows)
    for one in report["allowances"]:
        if (tokens := one["tokens_per_day"]) is not None:
            display.say(
                f"{one['key']} has used {one['tokens_today']:,} of {tokens:,} tokens today."
            )
        if (money := one["spend_per_month"]) is not None:
            spent = one["spend_this_month"]
            display.say(f"{one['key']} has spent {spent:,.4f} of {money:g} this month.")


def _print_csv(report: Any) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*report["by"], *_AMOUNTS])
    for row in report["rows"]:
        labels = [_as_text_cell(row[name]) for name in report["by"]]
        writer.writerow([*labels, *(row[name] for name in _AMOUNTS)])


def _as_text_cell(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula. A remote server may have chosen it."""
    text = display.plain(name) if name else ""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
