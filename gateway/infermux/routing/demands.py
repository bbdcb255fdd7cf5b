"""Whether a variant can meet what a request demands."""

from msgspec import Struct

from infermux.core.engine import Capabilities
from infermux.core.errors import InvalidRequest, UnsupportedModality
from infermux.core.request import Feature, Modality, Request


class Demands(Struct, frozen=True):
    modalities: frozenset[Modality] = frozenset({"text"})
    features: frozenset[Feature] = frozenset()

    @classmethod
    def of(cls, request: Request) -> "Demands":
        return cls(request.modalities(), request.features())


def unmet(demands: Demands, capabilities: Capabilities, engine: str) -> InvalidRequest | None:
    if lacking := demands.modalities - capabilities.modalities:
        return UnsupportedModality(
            f"This model takes no {' or '.join(sorted(lacking))} input on the {engine} engine.",
            "Leave it out, or choose a model that takes it.",
            param="messages",
        )
    if missing := demands.features - capabilities.features:
        feature = min(missing)
        if feature == "completion":
            return InvalidRequest(
                f"The {engine} engine takes no raw prompt.", "Use /v1/chat/completions."
            )
        return InvalidRequest(
            f"The {engine} engine does not support `{feature}` for this model.",
            "Leave it out, or serve the model with another engine.",
            param=feature,
        )
    return None
