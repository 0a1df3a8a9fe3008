"""Reads our checkpoints by docs/file-format.md and formats.md alone.

It uses neither the package nor torch nor safetensors. If it needs a change, so do those pages.
"""

import json
import re

import numpy as np

DTYPES = {"U8": "u1", "I32": "<i4", "F16": "<f2", "BF16": "<u2", "F32": "<f4"}
BLOCK_FORMATS = {"nvfp4": ("fp4_e2m1", 16, "e4m3"), "mxfp4": ("fp4_e2m1", 32, "e8m0")}
NUMBER_BYTES = {None: 0, "e4m3": 1, "e8m0": 1, "int8": 1, "float16": 2, "float32": 4}
# The element, the size of a group, the bits of an integer, and the record's two parts in bytes.
TWO_LEVELS = {
    "q2_k": ("uint2", 16, 4, 8, 4),
    "q3_k": ("int3", 16, 6, 8, 0),
    "q4_k": ("uint4", 32, 6, 8, 2),
    "q5_k": ("uint5", 32, 6, 8, 2),
    "q6_k": ("int6", 16, 8, 8, 2),
    "iq4_xs": ("iq4", 32, 6, 4, 2),
}
TABLES = {
    "nf4": np.float32(
        [
            *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
            *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
        ]
    ),
    "fp4_bnb": np.float32(np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).flatten() / 12),
    "iq4": np.float32([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
}


def read_safetensors(file):
    """The tensors and the metadata."""
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata, tensors = header.pop("__metadata__", {}), {}
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        values = np.frombuffer(data[start + first : start + end], DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":
            values = (values.astype("<u4") << 16).view("<f4")
        tensors[name] = values.reshape(entry["shape"])
    return tensors, metadata


def read_checkpoint(path):
    """A dense state dict, with each quantized weight in float64. A Conv1D's is [N, K]."""
    tensors = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        found, metadata = read_safetensors(file)
        tensors |= found
    if path.is_dir():
        config = json.loads((path / "config.json").read_text())["quantization_config"]
        assert config["quant_method"] == "fpx"
        assert (config["version"], config["layout"]) in ((1, 1), (2, 1))
    if "fpx_version" in metadata:
        assert metadata["fpx_version"] in ("1", "2")
        contents = json.loads(metadata["fpx_contents"])
        tensors |= {alias: tensors[name] for alias, name in contents["aliases"].items()}
        weights = {f"{name}.weight": layer for name, layer in contents["layers"].items()}
        weights |= contents.get("weights", {})
    else:
        weights = take_descriptions(tensors, path.is_dir())
    for name, weight in weights.items():
        assert weight["layout"] == 1
        prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        codes, scales = tensors.pop(f"{prefix}codes"), tensors.pop(f"{prefix}scales")
        matrix = read_weight(codes, scales, weight["format"], weight["in_features"])
        tensors[name] = from_matrix(matrix, weight) if weight.get("kind") else matrix
    return tensors


def take_descriptions(tensors, is_folder):
    """By the names of the weights."""
    texts = {}
    for key in [*tensors]:
        if is_folder and key.endswith((".codes", "_codes")):
            name = key.removesuffix("codes") + "weight" if key.endswith(".codes") else key[:-6]
            texts[name] = bytes(tensors.pop(name)).decode()
        elif key.endswith("._extra_state"):
            for line in bytes(tensors.pop(key)).decode().split("\n"):
                attribute, _, text = line.rpartition(": ")
                texts[key.removesuffix("_extra_state") + (attribute or "weight")] = text
    return {name: parse_description(text) for name, text in texts.items()}


def parse_description(text):
    pattern = r"(\w+) K=(\d+) layout=(\d+)(?: (\w+) shape=(\S+) axes=(\S+))?"
    format, depth, layout, kind, shape, axes = re.fullmatch(pattern, text).groups("")
    lists = {"shape": json.loads(f"[{shape}]"), "axes": json.loads(f"[{axes}]")}
    return {
        "format": format,
        "in_features": int(depth),
        "layout": int(layout),
        "kind": kind,
    } | lists


def from_matrix(matrix, description):
    ordered = [description["shape"][axis] for axis in description["axes"]]
    if description["kind"] == "experts":
        matrix = matrix.reshape(ordered[0], -1, ordered[2])[:, : ordered[1]]
    return matrix.reshape(ordered).transpose(np.argsort(description["axes"]))


def parse_format(format):
    """The element, the size of a group, and the types of its scale and its shift."""
    if format.startswith(("nv", "mx")):
        return *BLOCK_FORMATS.get(format, (format[2:], 32, "e8m0")), None
    element, size, wide, shift = re.fullmatch(
        r"(.+?)(?:_g(\d+)(_f32)?(_zp|_zp8|_zp4|_offset)?)?", format
    ).groups()
    scale = size and ("float32" if wide else "float16")
    shift_types = {None: None, "_zp": "float16", "_zp8": "int8", "_zp4": "int4", "_offset": scale}
    return element, int(size or 128), scale, shift_types[shift]


def read_two_levels(codes, scales, format, depth):
    element, size, width, head, tail = TWO_LEVELS[format]
    start, groups = 256 * int(re.search(r"\d", element)[0]), 128 // size
    assert codes.shape == (-(-len(scales) // 16), -(-depth // 128), start + 16 * (head + tail))
    n, k = np.indices((len(scales), depth))

    def tile_byte(offset):
        return codes[n // 16, k // 128, offset].astype(np.int64)

    def field(first, count):
        total = 0
        for i in range(count):
            byte, bit = divmod(first + i, 8)
            place = np.where(byte < head, n % 16 * head, 16 * head + n % 16 * tail - head) + byte
            total |= (tile_byte(start + place) >> bit & 1) << i
        return total

    values = code_value(read_codes(tile_byte, n % 16, k % 128, element), element)
    d, group = number_value(field(0, 16), "float16"), k % 128 // size
    if element.startswith("uint"):
        values = values * d * field(32 + group * width, width)
        values -= number_value(field(16, 16), "float16") * field(
            32 + (groups + group) * width, width
        )
    else:
        values = values * d * (field(16 + group * width, width) - 2 ** (width - 1))
    return values * scales.view("<f4")[:, None]


def level_value(byte):
    low, width, index = float(np.float32(0.1)), float(np.float32(0.9)), byte % 128 + 1
    decade = np.log2(index).astype(int)
    count = 2**decade

    def edge(part):
        return np.float32(np.where(part < 0.5, low + width * part, 1 - width * (1 - part)))

    middle = (edge(index / count - 1) + edge((index + 1) / count - 1)) / np.float32(2)
    level = np.where(index == 128, np.float32(1), middle * np.float32(10.0 ** (decade - 6)))
    return np.where(byte < 128, level, -level)


def read_nested(codes, scales, element, depth):
    assert codes.shape == (-(-len(scales) // 16), -(-depth // 128), 1104)
    n, k = np.indices((len(scales), depth))

    def tile_byte(offset):
        return codes[n // 16, k // 128, offset].astype(np.int64)

    def number(first, kind):
        stored = sum(tile_byte(first + i) << 8 * i for i in range(NUMBER_BYTES[kind]))
        return np.float32(number_value(stored, kind))

    record = 1024 + 4 * (n % 16)
    peak, mean = number(record, "float16"), number(1088 + n % 16 // 4 * 4, "float32")
    scale = level_value(tile_byte(record + 2 + k % 128 // 64)) * abs(peak - mean) + mean
    values = code_value(read_codes(tile_byte, n % 16, k % 128, element), element)
    return values * scale.astype(np.float64) * scales.view("<f4")[:, None]


def read_weight(codes, scales, format, depth):
    if format in TWO_LEVELS:
        return read_two_levels(codes, scales, format, depth)
    if format.endswith("_dq"):
        return read_nested(codes, scales, format.removesuffix("_dq"), depth)
    if format.endswith("_perm"):
        stored = read_weight(codes[:-1], scales, format.removesuffix("_perm"), depth)
        weight = np.empty_like(stored)
        weight[:, codes[-1].flatten()[: 4 * depth].view("<i4") ^ np.arange(depth)] = stored
        return weight
    element, size, scale_type, shift_type = parse_format(format)
    bits, groups = int(re.search(r"\d", element)[0]), 128 // size
    shifts_start = 256 * bits + 16 * groups * NUMBER_BYTES[scale_type]
    tile_bytes = shifts_start + groups * (
        8 if shift_type == "int4" else 16 * NUMBER_BYTES[shift_type]
    )
    assert codes.shape == (-(-len(scales) // 16), -(-depth // 128), tile_bytes)
    n, k = np.indices((len(scales), depth))

    def tile_byte(offset):
        return codes[n // 16, k // 128, offset].astype(np.int64)

    def number(start, kind):
        index = n % 16 * groups + k % 128 // size
        if kind == "int4":
            return (tile_byte(start + index // 2) >> index % 2 * 4 & 15 ^ 8) - 8
        first = start + index * NUMBER_BYTES[kind]
        stored = sum(tile_byte(first + i) << 8 * i for i in range(NUMBER_BYTES[kind]))
        return number_value(stored, kind)

    values = code_value(read_codes(tile_byte, n % 16, k % 128, element), element)
    if "_zp" in format:
        values -= number(shifts_start, shift_type)
    if scale_type:
        values *= number(256 * bits, scale_type)
    if format.endswith("_offset"):
        values += number(shifts_start, shift_type)
    return values * scales.view("<f4")[:, None]


def split_of(element):
    return tuple(map(int, re.search(r"e(\d)m(\d)", element).groups()))


def read_codes(tile_byte, row, k, element):
    bits, is_integer = int(re.search(r"\d", element)[0]), not re.match(r"fp\d_e", element)
    low = 0 if is_integer else min(max(2 - split_of(element)[1], 0), 8 - bits)
    home = [*range(bits)] if is_integer else [*range(low, low + bits - 1), 7]
    spare = [position for position in range(8) if position not in home]
    order = [*range(bits)] if is_integer else [bits - 1, *range(bits - 1)]

    # For each step and each bit of the code: the word, the bit in the byte, and the turn.
    places = np.zeros((8, bits, 3), np.int64)
    for step in range(8):
        for i, bit in enumerate(order):
            if step < bits:
                places[step, bit] = step, home[bit], 0
                continue
            word, index = divmod((step - bits) * bits + i, 8 - bits)
            turned = not is_integer and i == 1 and index > 0
            turned = turned and spare[index] - spare[index - 1] == low + 1
            places[step, bit] = word, spare[index], turned

    chunk, byte = 16 * (k % 8 // 2) + row, 2 * (k % 2) + k % 16 // 8
    code = 0
    for bit in range(bits):
        word, position, turn = np.moveaxis(places[k // 16, bit], -1, 0)
        alone = (word == bits - 1) & (bits % 2 == 1)
        start = 512 * (word // 2) + np.where(alone, 4 * chunk, 8 * chunk + 4 * (word % 2))
        code |= (tile_byte(start + (byte - turn) % 4) >> position & 1) << bit
    return code


def code_value(code, element):
    """Of a code that is a number."""
    if element in TABLES:
        return TABLES[element][code].astype(np.float64)
    if element.startswith("uint"):
        return code.astype(np.float64)
    if element.startswith("int"):
        return code - 2.0 ** (int(element[3]) - 1)
    e, m = split_of(element)
    bias = 2 ** (e - 1) - 1 + element.endswith("fnuz")
    exponent, fraction = code >> m & 2**e - 1, code % 2**m / 2**m
    magnitude = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.where(code >> e + m, -magnitude, magnitude)


def number_value(stored, kind):
    if kind == "e4m3":
        return code_value(stored, "fp8_e4m3")
    if kind == "e8m0":
        return 2.0 ** (stored - 127)
    return stored.astype(f"u{NUMBER_BYTES[kind]}").view(kind).astype(np.float64)
