"""FpxConfig in transformers. Importing this module registers it."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer

from .._base.form import weight_name
from .._base.versions import is_ours
from .._ops import dtype_name
from .._quantize.dequantize import dequantize_layers
from .._quantize.layer_choice import quantized_weights
from . import transformers_ties
from .config import FpxConfig
from .foreign import check_unquantized
from .loading import KEPT_IN_FLOAT32, Arrivals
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


class FpxQuantizer(Quantizer, HfQuantizer):
    state_dict_to_save: dict[str, Tensor] | None = None
    _has_own_names = False
    unplaced: frozenset[str] = frozenset()  # stored tensors that are known to have no place

    def validate_environment(self, *args: Any, weights_only: bool = True, **kwargs: Any) -> None:
        self._weights_only = weights_only
        if int(transformers.__version__.partition(".")[0]) < 5:
            raise ImportError(f"FpxConfig needs transformers 5, not {transformers.__version__}")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        dtype_name(dtype)
        self._dtype = dtype
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        from transformers.modeling_utils import load_state_dict

        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "transformers' tp_plan and distributed_config cannot split quantized weights. "
                "Load without them, and use torch's parallelize_module"
            )
        files = kwargs.get("checkpoint_files") or []
        self._ties = transformers_ties.Loading(model)
        if self.pre_quantized and not files:
            raise ValueError("an fpx checkpoint loads from its folder, and not from state_dict=")
        tensors = read_tensors(files, partial(load_state_dict, weights_only=self._weights_only))
        if (stored := StoredLayers(tensors)).is_quantized:
            self.pre_quantized = True  # even if the config has lost its entry
            self._folder = Path(files[0]).parent
            self._prepare_stored_layers(model, stored, read_unplaced(files))
            return

        def reason_to_leave(key: str) -> str | None:
            return KEPT_IN_FLOAT32 if self._stays_in_float32(model, key) else None

        self._arrivals = Arrivals(model, self.quantization_config, reason_to_leave)
        if self.pre_quantized:
            self._arrivals.refuse_stale_weights(files)
            self.pre_quantized = False
        self.check_tensors(model, tensors)

    def check_tensors(self, model: Any, tensors: dict[str, Tensor]) -> None:
        if self._arrivals is not None:
            locate = self.locator(model)
            check_unquantized(model, tensors, lambda key: locate(key)[0])
            self._arrivals.stored = {locate(key)[0] for key in tensors}

    def check_all_arrived(self) -> None:
        if self._arrivals is not None:
            self._arrivals.check_all_arrived()

    def keys_as_saved(self, model: Any) -> set[str]:
        """Without the blocks that the caller's options add, such as `add_cross_attention`."""
        if (file := self._folder / "config.json").exists():
            with torch.device("meta"):
                model = type(model)(type(model.config).from_json_file(file))
        return set(model.state_dict())

    def _stays_in_float32(self, model: Any, key: str) -> bool:
        patterns = model._get_dtype_plan(self._dtype)
        return any(re.search(each.replace("*", ".*"), key) for each in patterns)

    def _prepare_stored_layers(self, model: Any, stored: StoredLayers, copied: set[str]) -> None:
        own = model.state_dict().keys()
        if copied:  # Another class may have a place for them, under the source's renamings.
            locate = self.locator(model)
            self.unplaced = frozenset(key for key in copied if locate(key)[0] not in own)
        keys = stored.other_keys | stored.weights.keys()
        self._has_own_names = keys - self.unplaced <= own
        locate = self.locator(model)
        parts = {key: stored.parts_of(key) for key in keys}
        weights = stored.prepare(model, lambda key: locate(key)[0])
        self._ties.share_stored(weights, lambda: {locate(key)[0]: parts[key] for key in keys})
        self._hooks = hook_state_dicts(model, drop_description)
        for key, layer in weights.items():
            if self._stays_in_float32(model, key):
                layer._dtype = torch.float32

    def locator(self, model: Any) -> Callable[[str], tuple[str, bool]]:
        """Gives the model's name for a stored tensor, and whether loading splits or joins that."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        steps = self.update_weight_conversions(get_model_conversion_mapping(model))
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        converters = [step for step in steps if not isinstance(step, WeightRenaming)]
        prefix, expected = model.base_model_prefix, model.state_dict()
        modules = dict(model.named_modules(remove_duplicate=False))

        def locate(key: str) -> tuple[str, bool]:
            name, converter = rename_source_key(key, renamings, converters, prefix, expected)
            if name in expected:
                return name, converter is not None
            if (unconverted := rename_source_key(key, [], [], prefix, expected)[0]) in expected:
                return unconverted, False
            # A class with another head has a prefix.
            bare = name.removeprefix(f"{prefix}.")
            if prefix not in modules:
                return bare, False
            is_in_base = f"{prefix}.{bare.partition('.')[0]}" in modules
            return f"{prefix}.{bare}" if is_in_base else name, False

        return locate

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> Any:
        """We save a model under its own names and shapes, as packed weights cannot be reshaped."""
        from transformers.core_model_loading import WeightRenaming

        if not self.pre_quantized:
            return weight_conversions
        renamings = [each for each in weight_conversions if isinstance(each, WeightRenaming)]
        return [] if self._has_own_names else renamings

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._is_waiting(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._arrivals is None or param_name not in self._arrivals.waiting:
            return param.element_size()
        return self._arrivals.packed_bytes(param_name) / param.numel()

    def get_quantize_ops(self) -> Any:
        return self

    def convert(
        self, tensors: dict[str, Any], missing_keys: set[str], **kwargs: Any
    ) -> dict[str, Any]:
        """transformers calls this with each weight that it has read."""
        assert self._arrivals is not None
        converted: dict[str, Tensor] = {}
        for key, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            is_free = key in self._arrivals.waiting and not self._arrivals.is_begun(key)
            if is_free and not self._arrivals.fits(key, weight):
                self._arrivals.leave(key, "the checkpoint's weight has another shape")
            if key in self._arrivals.waiting:
                converted |= (parts := self._arrivals.quantize(key, weight))
                arrived = {name for part in parts if (name := weight_name(part))}
                missing_keys -= arrived
                self._ties.suspend(arrived)
            else:
                converted[key] = weight
        return converted

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        _check_shapes(self._finish_loading(model))
        self._ties.restore()
        del self._ties
        if self.unplaced:  # They are stored as in the source, so an MTP head needs all conversions.
            model._weight_conversions = None
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | str | None = None) -> Any:
        dequantize_layers(model)
        # The default is the config's, which save_pretrained turns into a name.
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return model if dtype in (None, model.dtype) else model.to(dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        stored = as_stored(self.state_dict_to_save or model.state_dict())
        return transformers_ties.without_aliases(model, stored), {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True


def _check_shapes(model: nn.Module) -> None:
    """Some releases of transformers check no shape once there is a quantizer."""
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and hasattr(layer, "weight"):
            shape, expected = [*layer.weight.shape], [layer.out_features, layer.in_features]
            if shape != expected:
                raise ValueError(f"{name}.weight has shape {shape}, but the model's is {expected}")


def save(save_pretrained: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (config := config_to_save(model)) is None:
        if not is_ours(getattr(model.config, "quantization_config", None)):
            return save_pretrained(model, *args, **kwargs)
        with replacing(model, hf_quantizer=None), replacing(model.config, quantization_config=None):
            del model.config.quantization_config
            return save_whole(save_pretrained, model, *args, **kwargs)
    quantizer = FpxQuantizer(config)  # type: ignore[arg-type]
    quantizer.validate_environment()
    arguments = inspect.signature(save_pretrained).bind(model, *args, **kwargs).arguments
    quantizer.state_dict_to_save = arguments.get("state_dict")
    # A model may leave out a weight that it can compute, but it cannot compute the rounded one.
    left_out = {*(model._keys_to_ignore_on_save or ())} - quantized_weights(model).keys()
    with (
        replacing(model, hf_quantizer=quantizer, _weight_conversions=[]),
        replacing(model, _keys_to_ignore_on_save=left_out),
        replacing(model.config, quantization_config=config),
    ):
        return save_whole(save_pretrained, model, *args, **kwargs)


# Not through register_quantization_config: one FpxConfig serves both libraries, and so cannot
# have a base class from either.
AUTO_QUANTIZATION_CONFIG_MAPPING["fpx"] = FpxConfig
AUTO_QUANTIZER_MAPPING["fpx"] = FpxQuantizer
