"""What save_pretrained writes. docs/file-format.md defines the format."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from .._base.json_objects import check_limit
from .._base.messages import blaming
from .._checkpoint import own_format
from .._checkpoint.contents import packed_layers, unplaced_names
from .._checkpoint.headers import MOST_TENSORS, read_headers
from .._layer.conv1d import weight_matrix
from .._linear import FpxLinear
from .._quantize.layer_choice import is_plain_linear, quantized_layers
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
        if hasattr(layer.codes, "device_mesh"):
            raise ValueError(f"{name} is split across ranks; save the model before that")
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if config is None:
        return FpxConfig(Counter(layer.format for layer in layers.values()).most_common(1)[0][0])
    if not isinstance(config, FpxConfig):
        raise ValueError(
            f"the model was loaded with a {type(config).__name__} and now has fpx layers, which "
            "that config cannot describe. Use torch_fpx_backend.save"
        )
    return config


def as_stored(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """A layer's description takes the name of its weight, with a shape that no weight has.

    Without our package, transformers would otherwise miss the weight and make up a random one.
    """
    described = {key.removesuffix("codes") for key in state_dict if key.endswith(".codes")}
    names = {f"{prefix}_extra_state": f"{prefix}weight" for prefix in described}
    return {names.get(key, key): tensor for key, tensor in state_dict.items()}


class StoredLayers:
    """The quantized layers of a checkpoint, checked against the model before any is read."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self.layers = own_format.take_descriptions(tensors)
        self.is_quantized = bool(self.layers or packed_layers(tensors))
        self.other_keys = tensors.keys() - {
            f"{name}.{part}" for name in self.layers for part in ("codes", "scales")
        }

    def prepare(
        self, model: nn.Module, name_in_model: Callable[[str], str] = str
    ) -> dict[str, FpxLinear]:
        """Empties the layers that the checkpoint has quantized, and returns them."""
        modules = dict(model.named_modules(remove_duplicate=False))
        for key in self.other_keys:
            name, _, part = key.rpartition(".")
            if part == "codes" and is_plain_linear(modules.get(name_in_model(name))):
                with blaming(name):
                    raise ValueError(
                        "the checkpoint has its codes, but not their format. "
                        "If torch_fpx_backend.save wrote it, use load_"
                    )
        for name, stored in self.layers.items():
            if (layer := modules.get(name_in_model(name))) is None:
                continue
            with blaming(name):
                if not is_plain_linear(layer):
                    raise ValueError(f"it is quantized, but a {type(layer).__name__} in the model")
                shape = weight_matrix(layer).shape
                _check_shape(self._tensors, name, stored.in_features, [*shape])
                format = own_format.read_weight(stored, self._tensors, shape, f"{name}.").format
            if not isinstance(layer, FpxLinear):
                make_empty(layer, format)
        self._tensors = {}
        return quantized_layers(model)


def _check_shape(tensors: dict[str, Tensor], name: str, size_k: int, expected: list[int]) -> None:
    scales = tensors.get(f"{name}.scales")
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
