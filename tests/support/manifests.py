"""Full-size models and adapters with no values: their files are headers, and holes."""

import gzip
import json
import math
import struct
from collections import defaultdict


def read(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def hollow(path, shapes):
    """Alphas are 1, and all else takes no room on the disk."""
    header, end = {}, 0
    for name, shape in sorted(shapes.items(), key=lambda entry: not entry[0].endswith(".alpha")):
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text, count = json.dumps(header).encode(), sum(name.endswith(".alpha") for name in shapes)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + struct.pack("<e", 1) * count)
        file.truncate(8 + len(text) + end)
    return path


def base(folder, shapes):
    if not any("/" in name for name in shapes):
        return hollow(folder / "base.safetensors", shapes)
    components = defaultdict(dict)
    for name, shape in shapes.items():
        component, _, key = name.partition("/")
        components[component][key] = shape
    for component, own in components.items():
        hollow(folder / component / "model.safetensors", own)
    (folder / "model_index.json").write_text(json.dumps(dict.fromkeys(components, ())))
    return folder
