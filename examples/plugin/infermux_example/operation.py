"""An operation, with its route: list the questions that have a word in them."""

from typing import Any

import msgspec

from infermux import sdk


class LookUp(sdk.Task, frozen=True, kw_only=True):
    word: str


class Matches(msgspec.Struct):
    questions: list[str]


class LookUpBody(msgspec.Struct):
    word: str
    model: str = ""


def decode(raw: dict[str, Any], limits: sdk.Limits, record: sdk.Record) -> sdk.TaskCall:
    body = sdk.parse_body(raw, LookUpBody)
    return sdk.TaskCall(LookUp(model=body.model, word=body.word), render=msgspec.json.encode)


ROUTE = sdk.Endpoint(
    name="look_up",
    path="/v1/look-up",
    summary="List the questions that have a word in them.",
    decode=decode,
    body=LookUpBody,
    reply=Matches,
)
LOOK_UP = sdk.OperationSpec(name="look_up", task=LookUp, answer=Matches, endpoints=(ROUTE,))
