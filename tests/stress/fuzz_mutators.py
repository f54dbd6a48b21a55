"""Mutations that keep an input well-formed, so that it reaches the code behind the JSON parser."""

import json
from zlib import crc32

EDGE_VALUES = [None, True, -1, 0, 1.5, 1e308, 2**70, "", "x", "\ud800", [], [None], [[]], [{}], {}, {"a": {}}]
# Exceeds Python's recursion limit, but not the depth limit of a C parser.
DEEPLY_NESTED_JSON = "[" * 1500 + "]" * 1500


def mutate_json_line(data, rng):
    """Replace one JSON value in one line. Most byte-level mutations only produce invalid JSON."""
    lines = data.split(b"\n")
    index = rng.choice([index for index, line in enumerate(lines) if line.rstrip().endswith((b"}", b"]"))])
    prefix = b"data:" if lines[index].startswith(b"data:") else b""
    lines[index] = prefix + _replace_random_value(lines[index].removeprefix(prefix), rng)
    return b"\n".join(lines)


def _replace_random_value(text, rng):
    def walk_entries(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            yield parent, key
            if isinstance(parent[key], (dict, list)):
                yield from walk_entries(parent[key])

    root = [json.loads(text)]
    parent, key = rng.choice(list(walk_entries(root)))
    parent[key] = rng.choice([*EDGE_VALUES, "<deep>", {"a": "<deep>"}])
    return json.dumps(root[0]).replace('"<deep>"', DEEPLY_NESTED_JSON).encode()


def mutate_event_frame(data, rng):
    """Replace one JSON value in a Bedrock frame, and recompute the checksums so that it is decoded."""
    frames = []
    while data:
        size = max(16, int.from_bytes(data[:4]))
        frames.append(data[:size])
        data = data[size:]
    frame = frames[index := rng.randrange(len(frames))]
    end_of_headers = 12 + int.from_bytes(frame[4:8])
    content = frame[12:end_of_headers] + _replace_random_value(frame[end_of_headers:-4], rng)
    prelude = (len(content) + 16).to_bytes(4) + frame[4:8]
    frame = prelude + crc32(prelude).to_bytes(4) + content
    frames[index] = frame + crc32(frame).to_bytes(4)
    return b"".join(frames)
