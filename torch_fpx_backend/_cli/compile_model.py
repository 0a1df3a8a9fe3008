"""fpx compile --model: finds the kernels of a transformers or diffusers folder."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._base.json_objects import read_object
from .._base.messages import blaming, printable, some
from .._base.optional import in_one_line, need
from .._base.versions import is_ours
from .._compile.ahead import Survey
from .._formats.forms import empty_weight
from .._formats.rounding import round_weight
from .._kinds.recognize import forms_of, take_over
from .._layer.holder import Holder
from .._load.models import model_class, without_hub_kernels
from .._native import core, find_format
from .._ops import dtype_name
from .._quantize.include import DEFAULT_KINDS
from .._quantize.layer_choice import choose_layers, quantized_layers
from .._quantize.parents import update_parents
from .checkpoint_layers import Layer, kind_of_op
from .compile_script import tracing
from .model_files import choose_weights, list_files
from .quantize_job import usual_dtype
from .quantize_plan import choose_parts

_log = logging.getLogger("torch_fpx_backend.backend")

Inputs = Mapping[str, tuple[list[int], str | None]]  # sizes and a dtype, by the argument's name
Arguments = dict[str, Any]


def survey_model(
    folder: Path,
    target: core.Target,
    format: str | None,
    dtype: str | None,
    activations: str | None,
    inputs: Inputs,
) -> Survey:
    survey = Survey(target)
    chosen_format = None if format is None else find_format(format)
    model, usual_parts, loaded_dtype = _load(folder, dtype)
    components = {"": model} if isinstance(model, nn.Module) else model.components
    parts = {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    everything = model if isinstance(model, nn.Module) else nn.ModuleDict(parts)
    if chosen_format:
        if quantized_layers(everything):
            raise ValueError(f"{folder} is already quantized: omit --format")
        for name in usual_parts:
            _quantize_in_shape(parts[name], chosen_format, loaded_dtype)
        with _Conversions(survey):
            round_weight(
                torch.ones(core.TILE_N, core.TILE_K).to(loaded_dtype), chosen_format, False
            )
    if not (layers := quantized_layers(everything)):
        advice = "" if chosen_format else ". For a dense model, give the --format that it will have"
        raise ValueError(f"{folder} has no quantized layer{advice}")

    with blaming(folder):
        calls = _calls(model, inputs, loaded_dtype)
    with tracing(survey, f"cannot trace {folder}, so give a --script"), torch.no_grad():
        # Dense parts too, as a compiled part multiplies nothing.
        for part in parts.values():
            part.compile(backend="fpx", dynamic=False, options={"activations": activations})
        for arguments in calls:
            model(**arguments)

    # For a part that the user does not compile. Experts have the same kernels either way.
    eager = (_eager_call(each) for each in layers.values() if "weight" in each._forms)
    for layer, own_dtype in dict.fromkeys(eager):
        survey.keep(layer.kernels(own_dtype, target))
    unseen = [name for name, each in layers.items() if id(each._codes()) not in survey.weights]
    if len(unseen) == len(layers):
        raise RuntimeError(f"torch.compile put no quantized layer of {folder} in a graph")
    if unseen:
        _log.warning(
            "no traced call reached %s, so these get no fused kernels. Give an --input or a "
            "--script that reaches them",
            printable(some(unseen)),
        )
    return survey


def _eager_call(layer: Holder) -> tuple[Layer, str]:
    form, has_bias = layer._forms["weight"], getattr(layer, "bias", None) is not None
    sizes = (form.out_features, form.in_features)
    dtype = dtype_name(layer._logical_dtype())
    return Layer(layer.format, *sizes, has_bias, kind_of_op(form)), dtype


def _load(folder: Path, dtype: str | None) -> tuple[Any, list[str], torch.dtype]:
    """The model or pipeline, the parts that `fpx quantize` would choose, and their dtype."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    files = list_files(folder)
    parts, _ = choose_parts(str(folder), folder, files, None)
    with blaming(folder):
        configs = {part: read_object(folder / part / "config.json") for part in parts}
        for config in configs.values():
            if is_ours(config.get("quantization_config")):
                config.pop("transformers_weights", None)  # It holds a notice, and names no file.
        weights = [choose_weights(folder, files, part, configs[part]) for part in parts]
        kind = model_class(configs[""]) if "" in parts else need("diffusers").DiffusionPipeline
    with in_one_line(f"cannot read {folder}"):
        shards = [folder / shard for each in weights for shard in each.shards]
        chosen = getattr(torch, dtype) if dtype else usual_dtype(shards)
        variant = next(filter(None, (each.variant for each in weights)), None)
        model = kind.from_pretrained(
            folder,
            dtype=chosen,
            variant=variant,
            local_files_only=True,
            **without_hub_kernels(kind),
        )
    return model, parts, chosen


def _quantize_in_shape(model: nn.Module, format: core.Format, dtype: torch.dtype) -> None:
    """Gives it the layers that an FpxConfig would, with codes that are never written or read."""

    def veto(layer: nn.Module, name: str) -> str | None:
        is_usual = all(getattr(layer, each).dtype == dtype for each in forms_of(layer))
        return None if is_usual else "the model keeps it in float32"

    for choice in choose_layers(model, dict.fromkeys(DEFAULT_KINDS, format), veto)[0]:
        weights = {k: empty_weight(form, format.name, "cpu") for k, form in choice.forms.items()}
        for weight in weights.values():
            weight.scales.zero_()
        take_over(choice.layer, weights)
    update_parents(model)


class _Conversions(TorchFunctionMode):
    """Notes the kernels with which a GPU would round and pack a weight."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def __torch_function__(
        self, op: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for name, kind in core.Kind.__members__.items():
            if op is getattr(torch.ops.fpx, name):
                format = find_format(next(each for each in args if isinstance(each, str)))
                dtype = dtype_name(args[0].dtype) if args[0].is_floating_point() else "float32"
                self._survey.keep([core.emit_conversion(kind, format, self._survey.target, dtype)])
        return op(*args, **(kwargs or {}))


def _calls(model: Any, inputs: Inputs, dtype: torch.dtype) -> list[Arguments]:
    kind = type(model).__name__
    if not isinstance(model, nn.Module):
        if inputs or "prompt" not in inspect.signature(model.__call__).parameters:
            raise ValueError(f"a {kind} cannot be traced but from a prompt alone; give a --script")
        model.set_progress_bar_config(disable=True)
        return [{"prompt": "a", "num_inference_steps": 2, "output_type": "latent"}]
    if inputs:
        return [_tensors(inputs, dtype)]
    if getattr(model, "main_input_name", None) != "input_ids":
        names = ", ".join(inspect.signature(model.forward).parameters)
        raise ValueError(
            f"the shapes that a {kind} takes are unknown. Give its pipeline's folder, a --script, "
            f"or an --input for each tensor that you pass of: {names}"
        )
    shapes = [(1, 1), (2, 8)]  # A size of 1 allows more fusions.
    has_decoder = getattr(model.config, "is_encoder_decoder", False)
    tokens = ["input_ids", *(["decoder_input_ids"] if has_decoder else [])]
    return [{name: torch.ones(shape, dtype=torch.int64) for name in tokens} for shape in shapes]


def _tensors(inputs: Inputs, usual: torch.dtype) -> Arguments:
    arguments: Arguments = {}
    for name, (sizes, given) in inputs.items():
        dtype = getattr(torch, given, None) if given else usual
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"torch has no dtype {given!r}, which --input {name} names")
        outer, _, key = name.rpartition(".")
        if outer in inputs:
            raise ValueError(f"--input makes {outer} both a tensor and a dict")
        place = arguments.setdefault(outer, {}) if outer else arguments
        place[key] = torch.ones(sizes, dtype=dtype)
    return arguments
