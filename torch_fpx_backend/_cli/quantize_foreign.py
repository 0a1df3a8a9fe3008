"""`fpx quantize` for a single file, and for a model that another tool has quantized."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from .._base.messages import blaming, printable
from .._base.optional import in_one_line, need
from .._checkpoint.files import open_checkpoint
from .._checkpoint.folders import GGUF_SHARD
from .._foreign.lazy import LazyWeight
from .._formats.forms import round_in_form
from .._formats.packed_weight import PackedWeight
from .._integrations.config import FpxConfig
from .._integrations.loading import is_left_out
from .._kinds.recognize import kind_of
from .._layer.holder import Holder
from .._ops import DTYPE_NAMES
from .._quantize.include import DEFAULT_KINDS
from .._quantize.layer_choice import Choice, quantized_layers
from .._quantize.quantize import describe_rounding, quantize_
from .._quantize.report import QuantizedLayer, Report


def exact_dtype(source: Path) -> torch.dtype:
    """The one that rounds no unquantized tensor. A dense model keeps that of most weights."""
    with blaming(source):
        tensors = open_checkpoint(source).tensors
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        is_plain = not isinstance(tensor, LazyWeight) and tensor.dtype in DTYPE_NAMES
        counts[tensor.dtype] += tensor.numel() * (is_plain and name.endswith(("weight", "bias")))
    (usual, count), *others = (+counts).most_common() or [(torch.float32, 0)]
    is_dense = 2 * count > sum(tensor.numel() for tensor in tensors.values())
    return usual if is_dense or not others else torch.float32


def quantize_loaded(model: Any, config: FpxConfig) -> Report:
    """Rounds the dense layers, and the quantized ones again. Only one is dense at a time."""
    formats, again = config._formats(), dict[Holder, list[QuantizedLayer]]()
    names = {layer: name for name, layer in reversed(quantized_layers(model).items())}
    for layer in tqdm([*reversed(names)], "quantizing again", unit="layer", delay=1, leave=False):
        sharers = sorted(layer._sharers(), key=lambda each: kind_of(each) != "embedding")
        format = formats.get(str(kind_of(sharers[0])))
        if layer in again or not format or any(is_left_out(names[s], config) for s in sharers):
            continue
        choice = Choice({names[each]: each for each in sharers}, layer._forms, format)
        weights, records = {}, []
        for attribute, form in layer._forms.items():
            with torch.no_grad():
                values = layer._values(attribute, torch.float32)
                rounded = round_in_form(values, form, format, config.search)
            weights[attribute] = PackedWeight(
                rounded.codes, rounded.scales, format.name, form.in_features
            )
            before = layer._codes(attribute)
            records += [
                describe_rounding(choice, n, attribute, before, rounded) for n in choice.layers
            ]
        layer._set_weights(weights, layer._dtype)
        again |= {each: records if each is layer else [] for each in sharers}
    rest = quantize_(
        model,
        config.format,
        lambda _, name: not is_left_out(name, config),
        config.group_size,
        config.search,
        config.include or DEFAULT_KINDS,
    )
    done = {names[layer] for layer in again}
    layers = (*(record for records in again.values() for record in records), *rest.layers)
    return Report(rest.format, layers, (*(each for each in rest.skipped if each.name not in done),))


def write_tokenizer(file: Path, out: Path) -> None:
    """A GGUF file holds its tokenizer. The weights are of use without it, so it may fail."""
    file = file.with_name(GGUF_SHARD.sub(r"-00001-of-\2.gguf", file.name))
    try:
        with in_one_line("No tokenizer is written, so use the original model's"):
            # In a folder of its own, where no other model's files can be taken for its own.
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, file.name).symlink_to(file.absolute())
                # AutoTokenizer would first make a config, which fails where ours does not.
                tokenizers = need("transformers").PreTrainedTokenizerFast
                tokenizer = tokenizers.from_pretrained(folder, gguf_file=file.name)
            tokenizer.init_kwargs.pop("gguf_file", None)
            tokenizer.save_pretrained(out)
    except (RuntimeError, ValueError) as error:
        print(printable(str(error)), flush=True)
