"""Ways to damage bytes, text, pickles and JSON. Each takes a `random.Random` first."""

import copy
import json
import pickletools
import re

NUMBERS = [0, 1, -1, 2, 3, 5, 7, 8, 12, 16, 64, 255, 2**16, 2**31, 2**32 - 1, 2**47, 2**63, 10**30]
WORDS = ["", ".", "..", "/", "\\", "\0", "é", "\ud800", "(", "*", "(a*)*b", "a{99999}{99999}", " "]
WORDS += ["0", "9" * 5000, "../x", "/x", "{}", "%", "\n", "weight", "F32", "BF16", "U8", "F8_E4M3"]
VALUES = [None, True, False, 0.5, -0.0, 1e300, float("nan"), float("inf"), [], {}, [[]], [None]]
VALUES += [*NUMBERS, *WORDS, {"a": 1}, {"": {}}, [1, 2], ["a"], [0, 2**40], [1] * 70]
_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)


def times(chance):
    return range(chance.choice([1, 1, 1, 2, 2, 3, 6]))


def of_bytes(chance, data, reach=None):
    data = bytearray(data)
    for _ in times(chance):
        at, length = chance.randrange(min(reach or len(data), len(data)) + 1), chance.randint(1, 9)
        width = chance.choice([1, 1, 2, 4, 8])
        number = (chance.choice(NUMBERS) % 256**width).to_bytes(width, "little")
        match chance.randrange(12):
            case 0:
                del data[at : chance.choice([at + length, None])]
            case 1:
                data[at:at] = data[at : at + length] * chance.choice([1, 2, 1000])
            case 2 | 3 | 4 | 5:
                data[at : at + 1] = chance.randbytes(1)
            case _:
                data[at : at + width] = number
    return bytes(data)


def of_pieces(chance, pieces, others):
    pieces, pool = list(pieces), [*pieces, *others]
    for _ in times(chance):
        at, length = chance.randrange(len(pieces) + 1), chance.choice([1, 1, 1, 2, 3, 8])
        match chance.randrange(8):
            case 0:
                del pieces[at : at + length]
            case 1:
                run = pieces[at : at + length] if len(pieces) < 10_000 else []
                pieces[at:at] = run * chance.choice([1, 1, 1, 2, 40, 3000])
            case 2:
                pieces.insert(at, chance.choice(pool))
            case _:
                pieces[at : at + 1] = [chance.choice(chance.choice([pool, others]))]
    return pieces


def of_text(chance, text, words=()):
    return "".join(of_pieces(chance, _TOKEN.findall(text), [*words, *WORDS, *map(str, NUMBERS)]))


_OPCODES = [opcode.code.encode("latin1") for opcode in pickletools.opcodes]
_OPCODES += [b"K\0", b"K\1", b"J\xff\xff\xff\x7f", b"r\xff\xff\xff\x7f", b"2\x86" * 70, b"h\1"]
_OPCODES += [b"\x85" * 200_000, b"\x96" + bytes([0, 0, 0, 0, 4, 0, 0, 0]), b"cbuiltins\nset\n"]


def of_pickle(chance, data):
    starts = [start for _, _, start in pickletools.genops(data)]
    steps = [data[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
    return b"".join(of_pieces(chance, steps, _OPCODES))


def of_tree(chance, tree, keys=()):
    """Changes the values and keys of a dict, at any depth. `keys` are ones that it may lack."""
    tree = json.loads(json.dumps(tree))
    for _ in times(chance):
        places = list(_places(tree))
        if not places or (keys and chance.random() < 0.4):
            tree[chance.choice(keys or ["a"])] = _value(chance, places)
            continue
        owner, key = chance.choice(places)
        match chance.randrange(6), owner[key]:
            case 0, _:
                del owner[key]
            case 1, value if isinstance(owner, dict):
                del owner[key]
                owner[of_text(chance, key, keys)] = value
            case 2 | 3, str(text):
                owner[key] = of_text(chance, text)
            case _:
                owner[key] = _value(chance, places)
    return tree


def _value(chance, places):
    value = chance.choice(VALUES)
    if places and chance.random() < 0.25:
        owner, key = chance.choice(places)
        value = owner[key]
    return copy.deepcopy(chance.choice([value, value, value, [value], {"proj": value}]))


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])
