"""FpxConfig in diffusers. Importing this module registers it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor, nn

from .._base.form import layer_name, part_names
from .._base.messages import blaming, some
from .._base.versions import is_ours
from .._checkpoint.contents import attribute_of, owner_of
from .._checkpoint.headers import read_headers
from .._checkpoint.other_tensors import marks_in_header
from .._ops import dtype_name
from .._quantize.dequantize import dequantize_layers
from .._quantize.layer_choice import quantized_weights
from .config import FpxConfig
from .foreign import SingleFile, check_unquantized, plain
from .loading import KEPT_IN_FLOAT32, NOT_IN_CHECKPOINT, Arrivals
from .quantizer import Quantizer
from .saving import save_whole
from .stored import (
    StoredLayers,
    as_stored,
    config_to_save,
    drop_description,
    hook_state_dicts,
    read_tensors,
    read_unplaced,
    replacing,
)


class FpxQuantizer(Quantizer, DiffusersQuantizer):
    use_keep_in_fp32_modules = is_serializable = True
    _stored: StoredLayers | None = None
    _single_file: SingleFile | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if not hasattr(DiffusersQuantizer, "maybe_update_loaded_keys"):
            raise ImportError(f"FpxConfig needs a newer diffusers than {diffusers.__version__}")
        # The last call comes after "auto" has been resolved.
        self._device_map = device_map if isinstance(device_map, dict) else {}

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> Any:
        self._dtype = torch_dtype or torch.get_default_dtype()
        dtype_name(self._dtype)
        return self._dtype

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        from diffusers.models.model_loading_utils import load_state_dict

        self._keys, self._files = [*loaded_keys], checkpoint_files
        self._tensors = read_tensors(checkpoint_files, load_state_dict)
        if (stored := StoredLayers(self._tensors)).is_quantized:
            self._stored, self.pre_quantized = stored, True
        return self._keys

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        def stays_in_float32(key: str) -> bool:
            return any(part in owner_of(key).split(".") for part in kwargs["keep_in_fp32_modules"])

        single_file = kwargs.get("state_dict")
        keys = set(self._keys if single_file is None else single_file)

        def reason_to_leave(key: str) -> str | None:
            if key not in keys:
                return NOT_IN_CHECKPOINT
            return KEPT_IN_FLOAT32 if stays_in_float32(key) else None

        if self._stored is not None:
            layers = self._stored.prepare(model)
            if unplaced := self._stored.weights.keys() - layers.keys():
                raise ValueError(f"the model has no place for {some([*map(layer_name, unplaced)])}")
            keys -= read_unplaced(self._files) - model.state_dict().keys()
            for name in filter(stays_in_float32, layers):
                layers[name]._dtype = torch.float32
        else:
            self._arrivals = Arrivals(model, self.quantization_config, reason_to_leave)
            self._arrivals.stored = {*keys}
            if self._single_file is not None:
                self._single_file.check(model, kwargs["state_dict"])
                self._single_file = None
                unquantized = model.state_dict().keys() - self._arrivals.waiting.keys()
                self._cast(kwargs["state_dict"], unquantized)
                return
            if self.pre_quantized:
                self._arrivals.refuse_stale_weights(self._files)
            check_unquantized(model, self._tensors)
            # Now, so that a device map is made for the quantized sizes.
            for key in self._arrivals.waiting:
                self._arrivals.prepare(key)
            layers = quantized_weights(model)
        self._tensors = {}
        keys -= layers.keys()
        keys |= {part for key in layers for part in part_names(key)}
        self._keys[:] = keys  # diffusers holds this list.
        self._hooks = hook_state_dicts(model, drop_description)

    def _cast(self, tensors: dict[str, Tensor], keys: set[str]) -> None:
        for key in keys & tensors.keys():
            # diffusers takes fp8 for a quantizer's own, and would leave the parameter in float32.
            is_fp8 = tensors[key].dtype == torch.float8_e4m3fn
            tensors[key] = tensors[key].to(self._dtype) if is_fp8 else plain(tensors[key])

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Quantizes a mapped shard. diffusers' hook for one tensor misses those bound for disk."""
        if self._arrivals is None and self._stored is None:  # from_single_file has no model yet.
            self._single_file = SingleFile(state_dict, self._dtype)
            return self._single_file.tensors
        waiting = self._arrivals.waiting if self._arrivals else {}
        updated: dict[str, Tensor] = {}
        for key, tensor in state_dict.items():
            if self._arrivals is not None and key in waiting:
                dtype = getattr(self._arrivals.layer(key), attribute_of(key)).dtype
                updated |= self._arrivals.quantize(key, tensor.to(self._device_of(key), dtype))
            elif self._stored is None or key not in self._stored.weights:
                updated[key] = tensor
        return updated

    def _device_of(self, name: str) -> Any:
        while name and name not in self._device_map:
            name = owner_of(name)
        device = self._device_map.get(name, "cpu")
        return "cpu" if device == "disk" else device

    # from_single_file has no shards, and takes the next two instead.
    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return self._is_waiting(param_name)

    def check_quantized_param_shape(self, key: str, expected: Tensor, found: Tensor) -> None:
        raise ValueError(f"{key} has shape {[*found.shape]}, not {[*expected.shape]}")

    def create_quantized_param(
        self, model: Any, weight: Tensor, key: str, device: Any, *args: Any, dtype: torch.dtype
    ) -> Any:
        assert self._arrivals is not None
        layer = self._arrivals.layer(key)
        for name, part in self._arrivals.quantize(key, plain(weight).to(device, dtype)).items():
            setattr(layer, attribute_of(name), nn.Parameter(part, requires_grad=False))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._stored, self._keys = None, []
        return self._finish_loading(model)

    def _dequantize(self, model: Any) -> Any:
        dequantize_layers(model)
        model._internal_dict = _dense_config(model)
        return model

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return as_stored(state_dict), {}

    @property
    def supports_parallel_loading(self) -> bool:
        """Each thread would hold a layer in 16 bits."""
        return bool(self.pre_quantized)


def from_single_file(method: Callable[..., Any], kind: type, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("pretrained_model_link_or_path_or_dict")
    if is_ours(kwargs.get("quantization_config")) and isinstance(source, str | Path):
        file = Path(source)
        if file.suffix == ".safetensors" and file.is_file():
            with blaming(file):  # diffusers drops the header, where a mark may ask for a rotation.
                marks_in_header(read_headers(file))
    return method(kind, *args, **kwargs)


def save(save_pretrained: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (config := config_to_save(model)) is None:
        if not is_ours(model.config.get("quantization_config")):
            return save_pretrained(model, *args, **kwargs)
        with replacing(model, _internal_dict=_dense_config(model)):
            return save_whole(save_pretrained, model, *args, **kwargs)
    if kwargs.get("use_flashpack"):
        raise ValueError("FlashPack would cast the packed weights; save as safetensors")
    quantizer = FpxQuantizer(config)  # type: ignore[arg-type]
    quantizer.validate_environment()
    entries = type(model.config)({**model.config, "quantization_config": config})
    with replacing(model, hf_quantizer=quantizer, _internal_dict=entries):
        return save_whole(save_pretrained, model, *args, **kwargs)


def _dense_config(model: Any) -> Any:
    return type(model.config)({k: v for k, v in model.config.items() if k != "quantization_config"})


# diffusers has no function for this.
AUTO_QUANTIZATION_CONFIG_MAPPING["fpx"] = FpxConfig
AUTO_QUANTIZER_MAPPING["fpx"] = FpxQuantizer
