"""Plugs into transformers, diffusers, PEFT and torch.distributed as each of them is imported.

This file imports none of them, nor torch.
"""

import functools
import importlib
import logging
import sys
from types import ModuleType
from typing import Any

from .._base.import_hook import when_imported

_log = logging.getLogger("torch_fpx_backend.checkpoint")

# Importing one of these modules of ours registers its quantizer.
_QUANTIZERS = {
    "transformers.quantizers.auto": ".transformers_quantizer",
    "diffusers.quantizers.auto": ".diffusers_quantizer",
}

_STYLES = "torch.distributed.tensor.parallel.style"
# Methods that have no hook for us. Each adapter is given the method and its arguments, and only
# passes them on unless it sees a quantized layer.
_ADAPTERS = {
    "transformers.modeling_utils:PreTrainedModel.save_pretrained": "transformers_quantizer.save",
    "diffusers.models.modeling_utils:ModelMixin.save_pretrained": "diffusers_quantizer.save",
    "diffusers.loaders.single_file_model:FromOriginalModelMixin.from_single_file": (
        "diffusers_quantizer.from_single_file"
    ),
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline.save_pretrained": "saving.save_pipeline",
    "peft.tuners.tuners_utils:BaseTuner.merge_adapter": "lora.fuse",
    "peft.tuners.tuners_utils:BaseTuner.merge_and_unload": "lora.fuse",
    "peft.tuners.tuners_utils:BaseTuner._inject_parameters": "lora.prepare_target_parameters",
    "peft.utils.other:ModulesToSaveWrapper.update": "lora.with_dense_copy",
    "peft.utils.other:prepare_model_for_kbit_training": "lora.prepare_for_training",
    "peft.utils.other:_get_module_names_tied_with_embedding": "dense_weights.with_dense_names",
    "peft.peft_model:PeftModel._setup_prompt_encoder": "dense_weights.with_dense_names",
    "diffusers.loaders.peft:PeftAdapterMixin.fuse_lora": "lora.fuse",
    "diffusers.loaders.lora_base:LoraBaseMixin.fuse_lora": "lora.fuse",
    "diffusers.loaders.lora_pipeline:FluxLoraLoaderMixin._maybe_expand_lora_state_dict": (
        "lora.with_weights_in_state_dict"
    ),
    "transformers.modeling_utils:PreTrainedModel._resize_token_embeddings": "dense_weights.resize",
    "transformers.modeling_utils:PreTrainedModel.get_parameter_or_buffer": (
        "dense_weights.find_weight"
    ),
    "transformers.modeling_utils:PreTrainedModel.get_expanded_tied_weights_keys": (
        "dense_weights.with_dense_names"
    ),
    "transformers.modeling_utils:ModuleUtilsMixin.num_parameters": "dense_weights.count",
    "diffusers.models.modeling_utils:ModelMixin.num_parameters": "dense_weights.count",
    "transformers.modeling_utils:PreTrainedModel._adjust_missing_and_unexpected_keys": (
        "dense_weights.excuse_missing"
    ),
    "torch.nn.utils.parametrize:register_parametrization": "dense_weights.reparametrize",
    "torch.nn.utils.prune:BasePruningMethod.apply": "dense_weights.reparametrize",
    "torch.nn.utils.spectral_norm:SpectralNorm.apply": "dense_weights.reparametrize",
    "torch.nn.utils.weight_norm:WeightNorm.apply": "dense_weights.reparametrize",
    f"{_STYLES}:ColwiseParallel._partition_linear_fn": "parallel.by_columns",
    f"{_STYLES}:RowwiseParallel._partition_linear_fn": "parallel.by_rows",
    f"{_STYLES}:ColwiseParallel._partition_embedding_fn": "parallel.embedding_by_columns",
    f"{_STYLES}:RowwiseParallel._partition_embedding_fn": "parallel.embedding_by_rows",
}
# These have work to do before any quantized layer exists.
_CONFIG = "transformers.configuration_utils:PreTrainedConfig"
_EARLY_ADAPTERS = {
    "transformers.modeling_utils:_get_resolved_checkpoint_files": "transformers_files.resolve",
    "transformers.modeling_utils:PreTrainedModel._load_pretrained_model": "transformers_files.load",
    "transformers.modeling_utils:PreTrainedModel._finalize_model_loading": (
        "transformers_files.finalize"
    ),
    "diffusers.models.modeling_utils:ModelMixin._load_pretrained_model": (
        "hidden_config.refuse_in_diffusers"
    ),
    "diffusers.loaders.single_file_utils:load_single_file_checkpoint": (
        "hidden_config.refuse_single_file"
    ),
    "accelerate.utils.modeling:load_state_dict": "dense_layers.refuse_in_accelerate",
    "torch.nn.modules.module:Module._load_from_state_dict": "dense_layers.load",
    f"{_CONFIG}.to_json_file": "import_notice.add",
    f"{_CONFIG}._dict_from_json_file": "import_notice.remove",
}


def watch_for_libraries() -> None:
    for library, ours in _QUANTIZERS.items():
        when_imported(library, functools.partial(_register, ours))
    for place, adapter in (_ADAPTERS | _EARLY_ADAPTERS).items():
        library, _, method = place.partition(":")
        when_imported(library, functools.partial(_adapt, method, adapter))


def _register(ours: str, library: ModuleType) -> None:
    importlib.import_module(ours, __name__)


def _adapt(place: str, adapter: str, library: ModuleType) -> None:
    class_name, _, method_name = place.rpartition(".")
    owner = getattr(library, class_name, object) if class_name else library
    if (method := vars(owner).get(method_name)) is None:
        # A release that lacks the method must still import.
        _log.warning(
            "%s has no %s, which torch_fpx_backend wraps. Quantized models may not work with this "
            "release of the library",
            library.__name__,
            place,
        )
        return
    function = method.__func__ if isinstance(method, classmethod | staticmethod) else method
    needs_layer = adapter in _ADAPTERS.values()

    @functools.wraps(function)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        if needs_layer and "torch_fpx_backend._linear" not in sys.modules:
            return function(*args, **kwargs)
        # Not sooner: the library may be imported while one of our own modules is half made.
        module, _, name = adapter.partition(".")
        ours = importlib.import_module(f".{module}", __name__)
        return getattr(ours, name)(function, *args, **kwargs)

    setattr(owner, method_name, adapted if function is method else type(method)(adapted))
    if owner is library:
        # `from peft import ...` may have come first.
        for module in [*sys.modules.values()]:
            if getattr(module, "__dict__", {}).get(method_name) is function:
                setattr(module, method_name, adapted)
