"""Well-formed .pte and .litertlm files that hold no real model."""

import json
import struct
import zlib

from infermux.sdk import byte_alphabet

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ("<|im_start|>", "<|im_end|>")
START, END = 256, 257


def flatbuffer(root, header=b""):
    """A table is a dict by field. A number is `(kind, value)`, and a vector `(kind, [values])`."""
    data = bytearray(4) + header

    def link(at, value):
        data.extend(bytes(-len(data) % 4))
        struct.pack_into("<I", data, at, write(value) - at)

    def write(value):
        start, pending = len(data), []
        if isinstance(value, str):
            data.extend(struct.pack("<I", len(value.encode())) + value.encode() + b"\0")
        elif isinstance(value, tuple):
            data.extend(struct.pack(f"<I{len(value[1])}{value[0]}", len(value[1]), *value[1]))
        elif isinstance(value, list):
            data.extend(struct.pack("<I", len(value)) + bytes(4 * len(value)))
            pending = [(start + 4 + 4 * index, item) for index, item in enumerate(value)]
        else:
            count = max(value, default=0) + 1
            places = [4 + 8 * field if field in value else 0 for field in range(count)]
            data.extend(struct.pack(f"<{count + 2}H", 4 + 2 * count, 4 + 8 * count, *places))
            layout, start = start, len(data)
            data.extend(struct.pack("<i", start - layout) + bytes(8 * count))
            for field, item in value.items():
                if isinstance(item, tuple) and not isinstance(item[1], list):
                    struct.pack_into("<" + item[0], data, start + places[field], item[1])
                else:
                    pending.append((start + places[field], item))
        for at, item in pending:
            link(at, item)
        return start

    link(0, root)
    return bytes(data)


def proto(*fields):
    def varint(number):
        return (
            bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])
        )

    def field(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        if isinstance(value, float):
            return varint(number << 3 | 5) + struct.pack("<f", value)
        value = value.encode() if isinstance(value, str) else value
        return varint(number << 3 | 2) + varint(len(value)) + value

    return b"".join(field(*pair) for pair in fields)


def tokenizer_json():
    """One token for each byte, and ChatML's two."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": START + index, "content": marker, "special": True, **flags}
        for index, marker in enumerate(MARKERS)
    ]
    vocabulary = {text: token for token, text in enumerate([*byte_alphabet(), *MARKERS])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    parts = {"added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model}
    return json.dumps({"version": "1.0", **parts})


def write_tokenizer(folder, template=CHATML):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer_json())
    if template:
        (folder / "chat_template.jinja").write_text(template)


def write_pte(path, delegate="XnnpackBackend", context=2048, methods=("forward",), size=2**17):
    def tensor(*sizes):
        return {0: ("B", 5), 1: {2: ("i", list(sizes)), 8: ("b", 1)}}

    inputs = {2: [tensor(1, 128), tensor(1)], 3: ("i", [0, 1]), 8: ("q", [0, 4096])}
    plans = [{0: name, 7: [{0: delegate}], **inputs} for name in methods]
    if context:
        value = {0: ("B", 2), 1: {0: ("q", context)}}
        plans.append({0: "get_max_context_len", 2: [value], 4: ("i", [0])})
    header = b"ET12eh00" + struct.pack("<IQQ", 24, 4096, 4096)
    program = flatbuffer({1: plans, 4: [{0: ("Q", 0), 1: ("Q", size - 4096)}]}, header)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(program.ljust(size, b"\0"))
    return path


def write_bundle(path, *metadata, parts=(), pieces=None, graphs=None):
    """`graphs` is what the stand-in runtime finds in it, and goes at the end of the file."""
    text = tokenizer_json().encode()
    sections = [
        (5, proto(*(metadata or [(7, CHATML)])), None),
        (4, proto(*((1, proto((1, piece), (3, kind))) for piece, kind in pieces)), None)
        if pieces
        else (6, len(text).to_bytes(8, "little") + zlib.compress(text), None),
        *((3, b"graph", f"tf_lite_{part}") for part in ("prefill_decode", *parts)),
        (1, b"\n" + json.dumps(graphs or {}).encode(), None),
    ]
    tables, body = [], b""
    for kind, content, part in sections:
        items = [{0: "model_type", 1: ("B", 9), 2: {0: part}}] if part else []
        start, body = 4096 + len(body), body + content
        tables.append({0: items, 1: ("Q", start), 2: ("Q", start + len(content)), 3: ("B", kind)})
    header = flatbuffer({1: {0: tables}})
    start = b"LITERTLM" + struct.pack("<4IQ", 1, 7, 0, 0, 32 + len(header))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((start + header).ljust(4096, b"\0") + body)
    return path
