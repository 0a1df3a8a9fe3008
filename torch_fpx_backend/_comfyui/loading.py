"""Has ComfyUI build a model with packed linear layers, and tells those of its patches."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_detection
import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
from comfy.hooks import EnumHookMode
from comfy.patcher_extension import PatcherInjection
from torch import Tensor

from .._base.messages import printable
from .._compile.fusion.eight_bits import activation_dtype
from .files import Metadata
from .joining import Tensors, converted
from .layer import PackedLayer
from .packing import ModelFile, Packing
from .patches import Patch

_log = logging.getLogger("torch_fpx_backend.weight")
_KEY = "fpx"


class Linear(PackedLayer, comfy.ops.manual_cast.Linear):  # type: ignore[misc]
    pass


def load_diffusion_model(path: Path, format: str, activations: str | None, **_: Any) -> Any:
    device = comfy.model_management.get_torch_device()
    if activations:
        activation_dtype(activations, device)
    packing = Packing([path], format, device, _with_native_names)
    patcher = comfy.sd.load_diffusion_model_state_dict(
        packing.state_dicts.pop(),
        {"custom_operations": _operations(packing, activations)},
        packing.files[0].metadata,
        disable_dynamic=True,
    )
    if patcher is None:
        raise ValueError(f"ComfyUI finds no diffusion model in {printable(path.name)}")
    patcher.cached_patcher_init = load_diffusion_model, (path, format, activations)
    _attach(patcher, packing)
    return patcher


def load_text_encoder(paths: Sequence[Path], kind: str, format: str) -> Any:
    packing = Packing(paths, format, comfy.model_management.get_torch_device())
    options = {
        "custom_operations": _operations(packing, None),
        "initial_device": comfy.model_management.text_encoder_offload_device(),
    }
    clip = comfy.sd.load_text_encoder_state_dicts(
        packing.state_dicts,
        folder_paths.get_folder_paths("embeddings"),
        comfy.sd.CLIPType[kind.upper()],
        options,
        disable_dynamic=True,
    )
    if not packing.has_found_layer:  # ComfyUI takes any file that it does not know for CLIP-L.
        names = ", ".join(path.name for path in paths)
        raise ValueError(f"ComfyUI finds no text encoder in {printable(names)}")
    packing.state_dicts.clear()
    clip.patcher.cached_patcher_init = _text_encoder_patcher, (paths, kind, format)
    _attach(clip.patcher, packing)
    return clip


def _text_encoder_patcher(*arguments: Any, **_: Any) -> Any:
    return load_text_encoder(*arguments).patcher


def _with_native_names(tensors: Tensors, metadata: Metadata) -> Tensors:
    detection = comfy.model_detection
    prefixes = {detection.unet_prefix_from_state_dict(tensors): ""}
    own = comfy.utils.state_dict_prefix_replace({**tensors}, prefixes, filter_keys=True) or tensors
    if detection.model_config_from_unet(own, "", metadata=metadata) is not None:
        return tensors
    return converted(own, detection.convert_diffusers_mmdit) or tensors


def files_of(patcher: Any) -> list[ModelFile]:
    files: list[ModelFile] | None = patcher.get_attachment(_KEY)
    if files is None:
        raise ValueError("only a model from an fpx loader can be saved here")
    if patcher.patches or patcher.hook_patches or patcher.injections.keys() - {_KEY}:
        raise ValueError(
            "the model has a LoRA or another patch, which is never rounded into the weights. "
            "Save the loader's output, and apply the patch after loading"
        )
    return files


def _operations(packing: Packing, activations: str | None) -> type:
    class Unpacked(comfy.ops.manual_cast.Linear):  # type: ignore[misc]
        def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
            stored, own, key = state.get(f"{prefix}weight"), self.weight, f"{prefix}weight"
            fits = isinstance(stored, Tensor) and stored.shape == own.shape
            packing.has_found_layer |= fits
            packed = packing.packed(prefix.rstrip("."), state[key], own.dtype) if fits else None
            if packed is None:
                super()._load_from_state_dict(state, prefix, *others)
                return
            layer: Any = self
            layer.__class__ = Linear
            layer.hold(packed, activations)
            packing.note(state[key], layer)
            layer._load_from_state_dict(state | {key: packed}, prefix, *others)

    return type("Operations", (comfy.ops.manual_cast,), {"Linear": Unpacked})


def _attach(patcher: Any, packing: Packing) -> None:
    """The patcher's clones inherit all this."""
    patcher.set_attachments(_KEY, packing.files)
    # It injects again after each change to its weights, patches or hooks.
    patcher.set_injections(_KEY, [PatcherInjection(_hand_over_patches, lambda patcher: None)])
    # The other mode would cache merged weights, and write those past set_weight.
    patcher.hook_mode = EnumHookMode.MinVram
    patcher.size = 0  # It is counted again.
    formats = Counter(layer.weight.format for _, layer in _packed_layers(patcher))
    counts = ", ".join(f"{count} to {format}" for format, count in formats.items())
    _log.info("packed linear layers: %s; %.0f MB in all", counts or 0, patcher.model_size() / 1e6)


def _packed_layers(patcher: Any) -> list[tuple[str, Any]]:
    modules = patcher.model.named_modules()
    return [(f"{name}.weight", each) for name, each in modules if isinstance(each, PackedLayer)]


def _hand_over_patches(patcher: Any) -> None:
    if patcher.model.current_weight_patches_uuid != patcher.patches_uuid:
        return  # Another clone has the model, or none has.
    hooked = patcher.get_combined_hook_patches(patcher.current_hooks)
    dtype = getattr(patcher.model, "manual_cast_dtype", None)
    slow: Counter[str] = Counter()
    misfits = 0
    for key, layer in _packed_layers(patcher):
        patches = [Patch(*each) for each in (*patcher.patches.get(key, ()), *hooked.get(key, ()))]
        merge, wrappers = partial(_merge, key, layer), patcher.weight_wrapper_patches.get(key, [])
        is_new = layer.set_patches(patches, merge, wrappers, dtype or layer.weight.dtype)
        if is_new and layer.slow_reason:
            slow[layer.slow_reason] += 1
        misfits += is_new and layer.has_misfit
    if misfits:
        _log.warning("%d layers leave out a LoRA that was made for another size of layer", misfits)
    for reason, count in slow.items():
        _log.warning(
            "%d layers are dequantized and patched at every call, which is exact but slow. "
            "Their patch is not a plain LoRA: %s",
            count,
            reason,
        )


def _merge(key: str, layer: PackedLayer, patches: Sequence[Patch], weight: Tensor) -> Any:
    originals = {key: [(layer.weight, layer.convert_weight)]}
    return comfy.lora.calculate_weight(patches, weight, key, original_weights=originals)
