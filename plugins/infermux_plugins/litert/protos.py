"""The fields that are read from a bundle's Protocol Buffers. The rest are skipped."""

import functools
from typing import Any

# Each message's fields by number. A field's type is a scalar, or another of these messages.
_MESSAGES = {
    "Metadata": {
        3: "Roles roles",
        4: "Sampler sampler",
        6: "ModelType model_type",
        7: "bytes template",
        8: "repeated Channel channels",
    },
    "Roles": {1: "Affixes user", 2: "Affixes assistant", 3: "Affixes system"},
    "Affixes": {1: "bytes prefix", 2: "bytes suffix"},
    "Sampler": {2: "int32 top_k", 3: "float top_p", 4: "float temperature"},
    # One field is set, and its name is the architecture.
    "ModelType": {
        2: "bytes gemma3n",
        3: "bytes function_gemma",
        4: "bytes gemma3",
        5: "bytes qwen3",
        7: "bytes qwen2",
        8: "bytes gemma4",
    },
    "Channel": {1: "bytes name", 2: "bytes start", 3: "bytes end"},
    "SentencePiece": {1: "repeated Piece pieces"},
    "Piece": {1: "bytes text", 3: "int32 kind"},
}


def parse(message: str, data: bytes) -> Any:
    """Parse the message of this name. Raises `ValueError` for damaged data."""
    from google.protobuf.message import DecodeError

    try:
        return _classes()[message].FromString(data)
    except DecodeError as error:
        raise ValueError(error) from None


@functools.cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="litertlm.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declared in fields.items():
            *repeated, kind, field = declared.split()
            typed: dict[str, Any] = (
                {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            )
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            message.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([file])
