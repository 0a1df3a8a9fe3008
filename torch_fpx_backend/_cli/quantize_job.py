"""The work of `fpx quantize`: reads a model, and writes it quantized."""

import json
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from .._base.json_objects import Json, read_object
from .._base.messages import blaming, some
from .._base.optional import in_one_line, need
from .._base.staging import scratch_folder
from .._formats.elements import FLOATS
from .._integrations.config import FpxConfig
from .._load.load import load
from .._load.models import model_class, without_hub_kernels
from .._quantize.layer_choice import quantized_weights
from .._quantize.report import ConversionReport, Report
from .model_files import Weights, is_saved_weight
from .quantize_foreign import exact_dtype, quantize_loaded
from .quantize_plan import Plan
from .quantize_text import TextCalibration
from .unplaced import add_shard, find_unplaced

# transformers would load an adapter too, and then save nothing else. It also reads generation
# settings that it refuses to write.
_ONLY_COPIED = ("adapter_config.json", "generation_config.json")


@dataclass(frozen=True)
class Job:
    config: FpxConfig
    dtype: str | None
    device: torch.device
    has_format: bool  # whether the user has named one
    source_config: str | None = None
    calibration: TextCalibration | None = None

    def run_loaded(
        self, source: Path, out: Path, variant: str | None = None
    ) -> Report | ConversionReport:
        """For a single file, or a model that another tool has quantized."""
        if self.calibration:
            raise ValueError(f"--calibration needs an unquantized model's folder, and not {source}")
        dtype = getattr(torch, self.dtype) if self.dtype else exact_dtype(source)
        model = load(source, self.device, dtype, self.source_config)
        report: Report | ConversionReport = model.fpx_report
        if self.has_format or not (report.layers or quantized_weights(model)):
            report = quantize_loaded(model, self.config)
        elif not report.layers:
            raise ValueError(f"{source} is already quantized")
        elif self.config != FpxConfig():
            raise ValueError(f"{source} is quantized, and only with --format is it rounded again")
        with in_one_line("cannot write the checkpoint"):
            model.save_pretrained(out, variant=variant)
        if not self.dtype and dtype == torch.float32:  # A GPU should still default to 16 bits.
            config = read_object(out / "config.json")
            config.pop("dtype", None)
            (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        return report

    def run(self, plan: Plan, part: str, out: Path) -> Report | ConversionReport:
        """Writes the config and weights of one model of the plan."""
        title, weights = plan.title(part), plan.quantized[part]
        if part in plan.foreign:
            return self.run_loaded(plan.folder / weights.entry, out, weights.variant)
        config = read_object(plan.folder / part / "config.json")
        need("accelerate")
        kind, calibration = model_class(config), self.calibration
        passages = calibration.passages(plan.folder).to(self.device) if calibration else None
        with in_one_line(f"cannot read {title}"):
            shards = [plan.folder / shard for shard in weights.shards]
            dtype = getattr(torch, self.dtype) if self.dtype else usual_dtype(shards)
            with _view(plan, part, config) as folder:
                model, info = kind.from_pretrained(
                    folder,
                    use_safetensors=weights.format == "safetensors",
                    quantization_config=None if calibration else self.config,
                    dtype=dtype,
                    device_map={"": "cpu" if calibration else self.device},
                    **without_hub_kernels(kind),
                    output_loading_info=True,
                )
        if missing := info["missing_keys"]:
            raise ValueError(f"{title} lacks {some(missing)}")
        unused = info["unexpected_keys"]
        # Some tools describe their scales outside config.json, and loading then ignores them.
        if unused and any(
            t.itemsize == 1 and k.endswith("weight") for k, t in _stored_tensors(shards)
        ):
            raise ValueError(f"{title} is already quantized: its weights need {some(unused)}")
        if calibration and passages is not None:
            calibration.run(model, passages, self.config)
        report: Report = model.hf_quantizer.report
        if not report.layers:
            reasons = "".join(dict.fromkeys(f"; {layer.reason}" for layer in report.skipped))
            raise ValueError(f"{title} has no layer to quantize{reasons}")
        if not self.dtype:
            with blaming(title):
                _restore_other_dtypes(model, shards, dtype)
        with in_one_line("cannot write the checkpoint"):
            _save(model, weights, out)
            if unplaced := find_unplaced(model, _stored_tensors(shards), {*unused}):
                add_shard(out, weights.variant, unplaced, dtype if self.dtype else None)
                print(f"{kind.__name__} has no place for {some(unplaced)}, which are copied")
        # The dtype that "auto" loads, which transformers takes from whichever tensor comes first.
        given = not self.dtype and (config.get("dtype") or config.get("torch_dtype"))
        _amend_config(out, given or str(dtype).removeprefix("torch."))
        return report


@contextmanager
def _view(plan: Plan, part: str, config: Json) -> Iterator[Path]:
    """The model's folder as links, with only the chosen weights, under their plain name."""
    weights, source = plan.quantized[part], (plan.folder / part).absolute()
    stem = "model" if weights.format == "safetensors" else "pytorch_model"
    stem = "diffusion_pytorch_model" if "_class_name" in config else stem
    entry = f"{stem}.{weights.format}{'.index.json' if weights.entry.endswith('.json') else ''}"
    files = [*map(Path, plan.copied | weights.files), Path(part, "config.json")]
    names = [file.relative_to(part) for file in files if file.is_relative_to(part)]
    links = {name: name for name in names if str(name) not in _ONLY_COPIED}
    links[Path(entry)] = Path(weights.entry).relative_to(part)
    with scratch_folder(Path(tempfile.gettempdir())) as folder:
        for link, target in links.items():
            (folder / link).parent.mkdir(parents=True, exist_ok=True)
            (folder / link).symlink_to(source / target)
        yield folder


def _stored_tensors(shards: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """They are mapped, not read, unless the file is from before torch 1.6."""
    for shard in shards:
        if shard.suffix == ".safetensors":
            yield from load_file(shard).items()
        else:
            is_zip = zipfile.is_zipfile(shard)
            yield from torch.load(shard, "cpu", weights_only=True, mmap=is_zip).items()


def usual_dtype(shards: list[Path]) -> torch.dtype:
    """That of most weights. diffusers would widen them, and transformers trust the config."""
    counts: Counter[torch.dtype] = Counter()
    for _, tensor in _stored_tensors(shards):
        counts[tensor.dtype] += tensor.numel()
    return max(FLOATS, key=counts.__getitem__)


def _restore_other_dtypes(model: Any, shards: list[Path], usual: torch.dtype) -> None:
    """Loading casts every tensor to one dtype, which rounds a float32 norm among 16-bit weights."""
    quantized = quantized_weights(model)
    state = model.state_dict(keep_vars=True)
    # diffusers neither renames nor reshapes.
    locate = model.hf_quantizer.locator(model) if hasattr(model, "base_model_prefix") else None
    for key, stored in _stored_tensors(shards):
        if stored.dtype not in FLOATS:
            continue
        name, is_reshaped = locate(key) if locate else (key, False)
        if name in quantized or name not in state or state[name].dtype == stored.dtype:
            continue
        if not is_reshaped:
            state[name].data = stored.to(state[name].device, copy=True)
        elif stored.dtype != usual and not stored.to(state[name].dtype).to(stored).equal(stored):
            raise ValueError(f"{key} cannot stay in {stored.dtype}; choose a dtype with --dtype")


def _save(model: Any, weights: Weights, out: Path) -> None:
    # Under the same variant as the components that a pipeline copies.
    model.save_pretrained(out, variant=weights.variant)
    if not any(is_saved_weight(path.name) for path in out.iterdir()):
        raise RuntimeError("save_pretrained wrote no weights")


def _amend_config(out: Path, dtype: str) -> None:
    config = read_object(out / "config.json")
    config.pop("_name_or_path", None)  # the folder of links
    if "dtype" in config:
        config["dtype"] = dtype
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
