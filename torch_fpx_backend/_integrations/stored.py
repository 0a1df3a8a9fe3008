"""What save_pretrained writes. docs/file-format.md defines the format."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from .._base.description import EXTRA_STATE
from .._base.form import Form, layer_name, part_names, weight_name
from .._base.json_objects import check_limit
from .._base.messages import blaming, some
from .._checkpoint import own_format
from .._checkpoint.contents import attribute_of, join, owner_of, packed_weights, unplaced_names
from .._checkpoint.headers import MOST_TENSORS, read_headers
from .._formats.packed_weight import PackedWeight
from .._kinds.recognize import forms_of, kind_of, obstacle_to_take_over
from .._layer.holder import Holder
from .._layer.state_dict import decode, encode
from .._quantize.layer_choice import quantized_layers, quantized_weights
from .config import FpxConfig
from .loading import make_empty


def read_tensors(files: list[str], read_pickle: Callable[[str], Any]) -> dict[str, Tensor]:
    """They are mapped, not read. A file past our limits is refused before that."""
    tensors: dict[str, Tensor] = {}
    for file in map(Path, files):
        with blaming(file):
            if file.suffix == ".safetensors":
                count = len(tensors) + len(read_headers(file).entries)
                check_limit("tensors", count, MOST_TENSORS)
                tensors |= load_file(file)
            else:
                tensors |= read_pickle(str(file))
    return tensors


def read_unplaced(files: list[str]) -> set[str]:
    """`fpx quantize` puts them in the last shard."""
    last = Path(max(map(str, files)))
    with blaming(last):
        return unplaced_names(read_headers(last)) if last.suffix == ".safetensors" else set()


def config_to_save(model: nn.Module) -> FpxConfig | None:
    """None if no layer is quantized. A model need not have got its layers from an FpxConfig."""
    layers = quantized_layers(model)
    if not layers:
        return None
    for name, layer in layers.items():
        if layer._is_split():
            raise ValueError(f"{name} is split across ranks; save the model before that")
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if config is None:
        config = FpxConfig(Counter(layer.format for layer in layers.values()).most_common(1)[0][0])
    if not isinstance(config, FpxConfig):
        raise ValueError(
            f"the model was loaded with a {type(config).__name__} and now has fpx layers, which "
            "that config cannot describe. Use torch_fpx_backend.save"
        )
    kinds = {str(kind_of(layer)) for layer in layers.values()}
    if kinds == {"linear"}:
        return replace(config, include=None)
    named = {entry.partition("=")[0]: entry for entry in config.include or ()}
    return replace(config, include=[named.get(kind, kind) for kind in kinds])


def as_stored(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """A weight's description takes the name of the weight, with a shape that no weight has.

    Without our package, transformers would otherwise miss the weight and make up a random one.
    """
    stored: dict[str, Tensor] = {}
    for key, tensor in state_dict.items():
        found = decode(key, tensor) if attribute_of(key) == EXTRA_STATE else {}
        if found and all(part_names(name)[0] in state_dict for name in found):
            stored |= {name: encode(each) for name, each in found.items()}
        else:
            stored[key] = tensor
    return stored


class StoredLayers:
    """The quantized weights of a checkpoint, checked against the model before any is read."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self.weights = own_format.take_descriptions(tensors)
        self.is_quantized = bool(self.weights or packed_weights(tensors))
        self.other_keys = tensors.keys() - {p for key in self.weights for p in part_names(key)}

    def parts_of(self, key: str) -> list[Tensor]:
        """Empty for a tensor that is not a quantized weight."""
        parts = part_names(key) if key in self.weights else ()
        return [self._tensors[part] for part in parts if part in self._tensors]

    def prepare(
        self, model: nn.Module, name_in_model: Callable[[str], str] = str
    ) -> dict[str, Holder]:
        """Empties the layers that the checkpoint has quantized, and returns them by weight."""
        modules = dict(model.named_modules(remove_duplicate=False))
        for part in self.other_keys:
            if part.endswith("codes") and (key := weight_name(part)):
                own = name_in_model(key)
                if attribute_of(own) in _packable_forms(modules.get(owner_of(own))):
                    with blaming(layer_name(key)):
                        raise ValueError(
                            "the checkpoint has its codes, but not their format. "
                            "If torch_fpx_backend.save wrote it, use load_"
                        )
        found: defaultdict[str, dict[str, PackedWeight]] = defaultdict(dict)
        for key, stored in self.weights.items():
            own = name_in_model(key)
            if (layer := modules.get(owner_of(own))) is None:
                continue
            with blaming(layer_name(key)):
                if (form := _packable_forms(layer).get(attribute_of(own))) is None:
                    raise ValueError(f"it is quantized, but a {type(layer).__name__} in the model")
                _check_shape(self._tensors, key, stored.in_features, form)
                weight = own_format.read_weight(stored, self._tensors, key, form)
            found[owner_of(own)][attribute_of(own)] = weight
        for name, weights in found.items():
            if lacking := forms_of(modules[name]).keys() - weights.keys():
                raise ValueError(f"the checkpoint lacks {some([join(name, k) for k in lacking])}")
            if not isinstance(modules[name], Holder):
                make_empty([modules[name]], {k: each.format for k, each in weights.items()})
        self._tensors = {}
        return quantized_weights(model)


def _packable_forms(layer: nn.Module | None) -> Mapping[str, Form]:
    is_fit = layer is not None and (isinstance(layer, Holder) or not obstacle_to_take_over(layer))
    return forms_of(layer) if is_fit else {}


def _check_shape(tensors: dict[str, Tensor], key: str, size_k: int, form: Form) -> None:
    scales, expected = tensors.get(part_names(key)[1]), [form.packed_rows, form.in_features]
    if scales is not None and scales.dim() == 1 and [len(scales), size_k] != expected:
        raise ValueError(
            f"the file has K={size_k} and N={len(scales)}, but the model has K={expected[1]} and "
            f"N={expected[0]}. ignore_mismatched_sizes replaces only dense layers, so load the "
            "model with its saved sizes, and then replace or resize this layer"
        )


def hook_state_dicts(model: nn.Module, hook: Callable[..., None]) -> ExitStack:
    """On each quantized layer, until the result is closed."""
    hooks = ExitStack()
    for layer in dict.fromkeys(quantized_layers(model).values()):
        hooks.enter_context(layer.register_state_dict_post_hook(hook))
    return hooks


def drop_description(layer: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    """The loaders take each key of a state dict for a parameter or a buffer."""
    del state_dict[f"{prefix}_extra_state"]


@contextmanager
def replacing(owner: object, **attributes: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
