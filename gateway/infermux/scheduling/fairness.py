"""API keys of one priority take turns, however many requests each has sent.

The queue is served oldest first, so a key that has had a turn on a model is sent to the back, with
all its requests for that model. With only one key waiting, nothing is reordered.
"""

import math

from infermux.scheduling.queue import Queue
from infermux.scheduling.state import Ticket


def after_grant(queue: Queue, granted: Ticket, now: float) -> None:
    """Once `granted` has left the queue, send its key's other requests for the model back."""
    heads = _lane_heads(queue, granted)
    if any(head.key != granted.key for head in heads):
        for head in heads:
            if head.key == granted.key and head.candidates[0][0] is granted.candidates[0][0]:
                _send_back(head, now)


def before_arrival(queue: Queue, newest: Ticket, now: float) -> None:
    """If a key has no other request on this model, put it ahead of the keys being served there."""
    heads = _lane_heads(queue, newest)
    if all(head.key == newest.key for head in heads):
        return
    variant = newest.candidates[0][0]
    served = {holder.key for instance in variant.instances for holder in instance.holders}
    heads = [head for head in heads if head.candidates[0][0] is variant]
    if newest.key not in served and all(head.key != newest.key for head in heads):
        for head in heads:
            if head.key in served:
                _send_back(head, now)


def has_place(ahead: dict[bytes | None, int], key: bytes | None, limit: int) -> bool:
    """Whether the queue admits a request. A full one admits a key with under an equal share."""
    return sum(ahead.values()) < limit or ahead[key] < max(limit // len(ahead), 1)


def _lane_heads(queue: Queue, ticket: Ticket) -> list[Ticket]:
    """The oldest request of each lane that has the ticket's priority."""
    return [lane[0] for lane in queue.lanes.values() if lane[0].rank == ticket.rank]


def _send_back(head: Ticket, now: float) -> None:
    # Just after `now`, so that it also goes behind a request that arrives in this step.
    head.sent_back = math.nextafter(now, math.inf)
