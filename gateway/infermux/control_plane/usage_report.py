"""The answer of /admin/usage."""

import datetime
import functools
import re
from typing import Any, get_args

from msgspec import Struct

from infermux.config.access import account_of
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import InvalidRequest, did_you_mean, quote
from infermux.observability.usage import Amounts, Dimension, today


class UsageRow(Struct, kw_only=True, omit_defaults=True):
    """Of the first four fields, a row has those that the report is grouped by."""

    day: str | None = None
    key: str | None = None
    model: str | None = None
    variant: str | None = None
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    seconds: float
    cost: float


class AllowanceReport(Struct):
    key: str
    tokens_per_day: int | None
    tokens_today: int
    spend_per_month: float | None
    spend_this_month: float


class UsageReport(Struct):
    since: datetime.date
    today: datetime.date
    by: list[Dimension]
    rows: list[UsageRow]
    total: UsageRow
    allowances: list[AllowanceReport]


async def usage_report(gateway: Gateway, since: str, by: str) -> UsageReport:
    first_day, dimensions = _first_day(since), _dimensions(by)
    server = gateway.config.server
    names = {account_of(key): key.name for key in (*server.api_keys, *server.admin_keys)}
    sums = await gateway.usage.sums(first_day, dimensions)
    rows = []
    for values, amounts in sums:
        labels = dict[str, str](zip(dimensions, values, strict=True))
        if "key" in labels:
            labels["key"] = names.get(labels["key"], labels["key"])
        rows.append(_row(amounts, labels))
    total = functools.reduce(Amounts.plus, (amounts for _, amounts in sums), Amounts())
    return UsageReport(first_day, today(), dimensions, rows, _row(total, {}), allowances(gateway))


def allowances(gateway: Gateway) -> list[AllowanceReport]:
    server, usage = gateway.config.server, gateway.usage
    return [
        AllowanceReport(
            key.name,
            key.tokens_per_day and int(key.tokens_per_day),
            usage.tokens_today(account_of(key)),
            key.spend_per_month,
            round(usage.spend_this_month(account_of(key)), 9),
        )
        for key in (*server.api_keys, *server.admin_keys)
        if key.tokens_per_day is not None or key.spend_per_month is not None
    ]


def _row(amounts: Amounts, labels: dict[str, str]) -> UsageRow:
    rounded = amounts._replace(seconds=round(amounts.seconds, 3), cost=round(amounts.cost, 9))
    fields: dict[str, Any] = rounded._asdict() | labels
    return UsageRow(**fields)


def _first_day(since: str) -> datetime.date:
    """Read a day, a month, or a number of days that ends with today. The default is this month."""
    text = since.strip().lower()
    try:
        if days := re.fullmatch(r"([1-9]\d{0,4}) ?d(ays?)?", text):
            return today() - datetime.timedelta(days=int(days[1]) - 1)
        if re.fullmatch(r"\d{4}-\d\d", text):
            text += "-01"
        return datetime.date.fromisoformat(text) if text else today().replace(day=1)
    except ValueError:
        remedy = 'Write it like "2027-01-31", "2027-01" or "30d".'
        raise InvalidRequest(f"{quote(since)} is not a day.", remedy, param="since") from None


def _dimensions(by: str) -> list[Dimension]:
    known: dict[str, Dimension] = {name: name for name in get_args(Dimension)}
    words = by.lower().replace(",", " ").split() or ["key"]
    if unknown := [word for word in words if word not in known]:
        cause = f"Usage cannot be grouped by {quote(unknown[0])}."
        raise InvalidRequest(cause, did_you_mean(unknown[0], known), param="by")
    if "variant" in words:
        # A variant's name means something only beside its model's.
        words.insert(words.index("variant"), "model")
    return [known[word] for word in dict.fromkeys(words)]
