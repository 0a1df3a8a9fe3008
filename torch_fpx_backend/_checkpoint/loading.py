"""Loads a checkpoint: finds a place for each tensor, checks everything, then changes the model."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from .._base.description import Description
from .._base.form import layer_name, part_names
from .._base.messages import blaming, check_flag, some
from .._base.paths import as_path
from .._formats.elements import FP8_ELEMENTS, has_byte_scales
from .._formats.packed_weight import PackedWeight
from .._kinds.recognize import forms_of, kind_of
from .._native import find_format
from .._quantize.layer_choice import check_is_module
from .._quantize.report import ConversionReport, ConvertedLayer
from . import own_format
from .changes import Changes, weight_place
from .contents import attribute_of, join, owner_of, unplaced_names
from .conventions import Conventions, Request
from .files import Checkpoint, open_checkpoint, reading
from .foreign import gguf_weights, library_of, safetensors_weights
from .leftovers import check_leftovers
from .meta_buffers import rebuild_buffer
from .module_state import ModuleState
from .other_tensors import check_known_tool
from .places import Place, Places, identity, translate
from .readers.gguf import GgufFile
from .repacking import Repacking

_log = logging.getLogger("torch_fpx_backend.checkpoint")

# The tensors that have not yet found a place, by module and then by attribute.
Pending = defaultdict[str, dict[str, Tensor]]


def load_(
    model: nn.Module,
    path: str | os.PathLike[str],
    producer: str | None = None,
    strict: bool = True,
    *,
    nibble_order: str | None = None,
    swizzled: bool | None = None,
) -> ConversionReport:
    """Load a safetensors or GGUF checkpoint in place. The layers that it has quantized become so.

    The model keeps its dtypes and devices. Tensors on the meta device land on torch's default one.
    The report is printable, and lists the layers of another tool with their formats and sizes.

    Args:
        path: a file, a folder, or the index of a sharded checkpoint.
        producer: the tool that wrote the file, such as "modelopt" or "comfyui". Needed only
            where the file can be read in two ways.
        strict: False ignores tensors that the model has no place for, unless they may change a
            result, and lets the model keep the ones that the file lacks.
        nibble_order: "low_first" or "high_first", to override the producer's order of FP4 codes.
        swizzled: whether NVFP4 and MX block scales lie in 128x4 tiles, to override the producer.

    Raises:
        ValueError: for a bad argument or file. The model is then as it was.
    """
    check_is_module(model, "load_")
    file, request = as_path(path), Request(producer, nibble_order, swizzled)
    check_flag("strict", strict)
    places = Places(model)
    with blaming(file):
        return load_into(model, places, open_checkpoint(file), request, strict)


def load_into(
    model: nn.Module,
    places: Places,
    checkpoint: Checkpoint | GgufFile,
    request: Request,
    strict: bool,
) -> ConversionReport:
    default = torch.get_default_device()
    device = torch.device("cpu") if default.type == "meta" else default
    changes = Changes(device, ModuleState(places, strict))
    with reading():
        layers: list[ConvertedLayer] = []
        if isinstance(checkpoint, Checkpoint) and checkpoint.contents is not None:
            _plan_own(checkpoint, request, strict, places, changes)
        else:
            layers = _plan_foreign(checkpoint, request, strict, places, changes)
        changes.apply(model)
    report = ConversionReport(tuple(layers), ())
    report._log_costs()
    return report


def _plan_foreign(
    checkpoint: Checkpoint | GgufFile,
    request: Request,
    strict: bool,
    places: Places,
    changes: Changes,
) -> list[ConvertedLayer]:
    conventions = None
    if isinstance(checkpoint, GgufFile):
        if request not in (Request(), Request("gguf")):
            raise ValueError("it is a GGUF file, so it takes no other producer and no overrides")
        tensors = gguf_weights(checkpoint, places)
    else:
        if request.producer == "fpx":
            raise ValueError("producer is 'fpx', but the file has no fpx_version")
        if request.producer == "gguf":
            raise ValueError("producer is 'gguf', but the file is safetensors")
        check_known_tool(checkpoint.tensors, places.tensors)
        conventions = Conventions(checkpoint, request)
        tensors = safetensors_weights(checkpoint, conventions, places)
    repacking = Repacking(places, changes)
    repacking.run(tensors)
    _check_overrides_apply(request, {each.format for each in repacking.packed.values()})
    pending = _by_module(tensors)
    kinds = {key: kind_of(places.tensors[key].module) for key in repacking.packed}
    tables = {key: each for key, each in repacking.packed.items() if kinds[key] == "embedding"}
    _share_tied_weights(tables, pending, places, changes, is_mapped=False)
    quantized, has_bare_fp8 = {*map(owner_of, repacking.packed), *repacking.dense_layers}, False
    if conventions is not None:
        quantized |= _find_fp8(pending, conventions, places)
        has_bare_fp8 = bool(quantized) and conventions.allows_unscaled and not conventions.producer
    leftovers, missing = _plan_the_rest(pending, places.hooked, quantized, places, changes)
    check_leftovers(leftovers, places, quantized, missing, has_bare_fp8, strict)
    _check_missing(missing, places, strict)
    return repacking.layers


def _plan_own(
    checkpoint: Checkpoint, request: Request, strict: bool, places: Places, changes: Changes
) -> None:
    contents = checkpoint.contents
    assert contents is not None
    if request not in (Request(), Request("fpx")):
        raise ValueError("fpx wrote this file, so it takes no other producer and no overrides")
    tensors = {name: checkpoint.tensors[name] for name in checkpoint.headers.entries}
    tensors |= {alias: tensors[name] for alias, name in contents.aliases.items()}
    for name in contents.non_persistent:
        if name not in places.tensors:
            tensors.pop(name, None)
    names = {key: name for name, key in places.renamed.items()}
    pending = _by_module({translate(key, names): tensor for key, tensor in tensors.items()})
    weights = {translate(name, names): each for name, each in contents.weights.items()}
    quantized = _plan_own_weights(pending, weights, places, changes)
    # save says which entries hooks made, as its other tensors are the parameters themselves.
    hooked = places.hooked if contents.hooked is None else contents.hooked
    leftovers, missing = _plan_the_rest(pending, hooked, quantized, places, changes)
    if not missing:  # Else the model may want them in another form.
        for name in unplaced_names(checkpoint.headers):
            leftovers.pop(name, None)
    check_leftovers(leftovers, places, quantized, missing, False, strict)
    _check_missing(missing, places, strict)


def _plan_the_rest(
    pending: Pending, hooked: Iterable[str], quantized: set[str], places: Places, changes: Changes
) -> tuple[dict[str, Tensor], list[str]]:
    """Returns the tensors that have no place, and the names that the file lacks."""
    offered = sum(map(len, pending.values()))
    entries = _take(pending, hooked)
    changes.module_state.set_entries(entries)
    missing = _plan_tensors(pending, entries, places, changes)
    missing += _plan_module_state(pending, entries, places, changes)
    leftovers = {
        join(module, name): tensor
        for module, parts in pending.items()
        for name, tensor in parts.items()
    }
    if not quantized and leftovers and len(leftovers) == offered:
        raise ValueError(
            f"the model has a place for none of the tensors, such as {some(leftovers)}"
        )
    return leftovers, missing


def _take(pending: Pending, names: Iterable[str]) -> dict[str, Tensor]:
    found = {name: pending[owner_of(name)].pop(attribute_of(name), None) for name in names}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _by_module(tensors: dict[str, Tensor]) -> Pending:
    pending: Pending = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, attribute = name.rpartition(".")
        pending[module][attribute] = tensor
    return pending


def _plan_own_weights(
    pending: Pending, weights: dict[str, Description], places: Places, changes: Changes
) -> set[str]:
    """Returns the names of the layers."""
    packed = {}
    for key, stored in weights.items():
        name, attribute = owner_of(key), attribute_of(key)
        if name not in places.modules:
            continue
        with blaming(layer_name(key)):
            place = weight_place(key, places, changes)
            form = forms_of(place.module)[attribute]
            packed[key] = own_format.read_weight(stored, pending[name], attribute, form)
            changes.set_weight(place, packed[key], is_mapped=True)
        for part in part_names(attribute):
            del pending[name][part]
    layers = {*map(owner_of, packed)}
    for name in sorted(layers):
        found = changes.weights_for(places.modules[name])
        if dense := forms_of(places.modules[name]).keys() - found.keys():
            raise ValueError(f"the file has {name} quantized, but not its {some(dense)}")
    _share_tied_weights(packed, pending, places, changes, is_mapped=True)
    return layers


def _share_tied_weights(
    packed: dict[str, PackedWeight],
    pending: Pending,
    places: Places,
    changes: Changes,
    is_mapped: bool,
) -> None:
    """A tied weight may be stored under one of its names. A table serves before a head."""
    for tied in places.tied_names():
        dense = [key for key in tied if attribute_of(key) in pending[owner_of(key)]]
        stored = (key for key in tied if key in packed or key in dense)
        source = min(
            stored, key=lambda k: kind_of(places.tensors[k].module) == "linear", default=""
        )
        if source in packed:
            for key in tied:
                if key not in dense and not changes.has_weight_for(places.tensors[key]):
                    with blaming(layer_name(key)):
                        place = _sharing_place(key, places.tensors[source], places, changes)
                    changes.set_weight(place, packed[source], is_mapped)


def _sharing_place(key: str, source: Place, places: Places, changes: Changes) -> Place:
    place = weight_place(key, places, changes)
    if not all(forms_of(each.module)[each.attribute].is_matrix for each in (place, source)):
        raise ValueError(
            "it is tied to a quantized weight, which only a linear or embedding can be"
        )
    return place


def _find_fp8(pending: Pending, conventions: Conventions, places: Places) -> set[str]:
    """Outside the linear layers, a file that was simply cast to fp8 is simply cast back."""
    owners, widened = set(), set()
    for name, place in places.tensors.items():
        stored = pending[owner_of(name)].get(place.attribute)
        if stored is None or stored.dtype not in FP8_ELEMENTS:
            continue
        owners.add(owner_of(name))
        if stored.dtype == place.tensor.dtype:
            continue
        if stored.dim() > 1 and not conventions.allows_unscaled:
            raise ValueError(f"{name} is scaled fp8, but is not the weight of an nn.Linear")
        widened.add(name)
    if widened:
        _log.info("casting %s from fp8 to the model's dtype", some(widened))
    return owners


def _check_overrides_apply(request: Request, formats: set[str]) -> None:
    widths = {format.bits for format in map(find_format, formats) if has_byte_scales(format)}
    if request.nibble_order is not None and 4 not in widths:
        raise ValueError("nibble_order is for NVFP4 and MXFP4, and the file has no such layer")
    if request.swizzled is not None and not widths:
        raise ValueError("swizzled is for NVFP4 and MX, and the file has no such layer")


def _plan_tensors(
    pending: Pending, hooked: Collection[str], places: Places, changes: Changes
) -> list[str]:
    """Everything but the quantized weights. Returns the names that the file lacks."""
    missing = []
    for tied in places.tied_names():
        # A quantized layer leaves its tie. A shared one needs a weight under one name only.
        names = [name for name in tied if not changes.has_weight_for(places.tensors[name])]
        found = _take(pending, names)
        held = [places.tensors[name] for name in names]
        if not names or not (held[0].tensor.is_meta or any(p.is_persistent for p in held)):
            continue
        if found:
            (name, values), *others = found.items()
            apart = {key: each for key, each in others if not _is_alike(each, values)}
            # Some of transformers' configs always say that the head is tied, as T5's does.
            if apart and not (held[0].tensor.is_meta and library_of(places.modules[""])):
                raise ValueError(
                    f"the model ties {name} to {min(apart)}, but in the file they differ"
                )
            changes.set_tensor(name, [places.tensors[n] for n in names if n not in apart], values)
            for key, each in apart.items():
                changes.set_tensor(key, [places.tensors[key]], each)
        elif any(name in hooked for name in names):
            if held[0].tensor.is_meta:  # The model's own code needs a tensor to load into.
                changes.set_tensor(names[0], held, torch.zeros_like(held[0].tensor, device="cpu"))
        elif not any(place.is_persistent for place in held):
            changes.set_tensor(names[0], held, rebuild_buffer(names[0], places))
        else:
            missing.append(names[0])
    return missing


def _plan_module_state(
    pending: Pending, entries: Collection[str], places: Places, changes: Changes
) -> list[str]:
    """Returns the names that the file lacks."""
    states = _take(pending, places.extra_states)
    for name, state in states.items():
        changes.module_state.set_extra_state(places.extra_states[name], state)
    needed = {name: module.get_extra_state() for name, module in places.extra_states.items()}
    return [
        name
        for name, value in (needed | places.hooked).items()
        if value is not None and not (name in states or name in entries or name in places.tensors)
    ]


def _is_alike(tensor: Tensor, other: Tensor) -> bool:
    return identity(tensor) == identity(other) or (
        (tensor.dtype, tensor.shape) == (other.dtype, other.shape)
        and torch.equal(tensor.flatten().view(torch.uint8), other.flatten().view(torch.uint8))
    )


def _check_missing(missing: list[str], places: Places, strict: bool) -> None:
    tensors = places.tensors
    if empty := [name for name in missing if name in tensors and tensors[name].tensor.is_meta]:
        raise ValueError(f"the file has no {some(empty)}, which would stay on the meta device")
    if missing and strict:
        raise ValueError(f"the file has no {some(missing)}; strict=False keeps the model's own")
    if missing:
        _log.warning("the file has no %s; the model keeps its own", some(missing))
