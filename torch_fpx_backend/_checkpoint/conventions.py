"""Settles whose conventions a file follows, from the caller, the configs and the header."""

from dataclasses import dataclass

from .._base.json_objects import Json, field, read_object
from . import schemes
from .files import Checkpoint
from .other_tensors import has_scales, marks_in_header, refusal_of, take_marks
from .schemes import Scheme, SchemeOf

_READERS = {
    "awq": schemes.awq,
    "bitsandbytes": schemes.self_describing,
    "compressed-tensors": schemes.compressed_tensors,
    "deepseek": schemes.deepseek,
    "gpt-oss": schemes.self_describing,
    "gptq": schemes.gptq,
    "modelopt": schemes.modelopt,
    "quark": schemes.quark,
}
PRODUCERS = ("fpx", *sorted([*_READERS, "comfyui", "gguf"]))
NIBBLE_ORDERS = ("low_first", "high_first")
_METHODS = {"fp8": "deepseek", "mxfp4": "gpt-oss"}
_REFUSED = {"sdnq": "SDNQ", "nunchaku": "Nunchaku", "svdquant": "Nunchaku"}


@dataclass(frozen=True)
class Request:
    """What the caller says about the file."""

    producer: str | None = None
    nibble_order: str | None = None
    swizzled: bool | None = None

    def __post_init__(self) -> None:
        for name, choices in (("producer", PRODUCERS), ("nibble_order", NIBBLE_ORDERS)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} is one of {', '.join(choices)}, or None; not {value!r}")
        if not isinstance(self.swizzled, bool | None):
            raise ValueError(f"swizzled is True, False or None, not {self.swizzled!r}")


class Conventions:
    """Takes ComfyUI's marks out of the checkpoint's tensors."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        self.request = request
        configs = _find_configs(checkpoint)
        claims = {producer for producer, _ in configs}
        self._marks = marks_in_header(checkpoint.headers)
        if take_marks(checkpoint.tensors, self._marks):  # ModelOpt writes only the header's.
            claims.add("comfyui")
        self.producer = _settle(claims, request.producer)
        # Every config is read, so that none can ask for a rotation unnoticed.
        readers = [(producer, _READERS[producer](config)) for producer, config in configs]
        self._schemes: list[SchemeOf] = [
            reader for producer, reader in readers if producer in (self.producer, "deepseek")
        ]
        # The step of ModelOpt's export that may swizzle also writes these, and says no more.
        self.may_swizzle = any(
            key in header
            for header in checkpoint.headers.metadata
            for key in ("quantization_config", "_quantization_metadata")
        )
        self.allows_unscaled = self.producer == "comfyui" or (
            self.producer is None and not has_scales(checkpoint.tensors)
        )

    def scheme_of(self, layer: str, kind: str) -> Scheme:
        found = {scheme_of(layer, kind) for scheme_of in self._schemes} - {Scheme()}
        if len(found) > 1:
            raise ValueError("the configs disagree about it")
        if found:
            return found.pop()
        mark = self.mark_of(layer)
        return Scheme() if mark is None else schemes.comfy_scheme(mark)

    def mark_of(self, layer: str) -> Json | None:
        if layer in self._marks:
            return self._marks[layer]
        # A header may name its layers without the prefix that the tensors have.
        shorter = (layer[index + 1 :] for index, c in enumerate(layer) if c == ".")
        return next((self._marks[name] for name in shorter if name in self._marks), None)


def _find_configs(checkpoint: Checkpoint) -> list[tuple[str, Json]]:
    configs = checkpoint.headers.objects("quantization_config")
    path = checkpoint.headers.folder / "config.json"
    for model in (checkpoint.config or {}, read_object(path) if path.is_file() else {}):
        for source in (model, field(model, "text_config", dict, {})):
            configs.append(field(source, "quantization_config", dict, {}))
            configs.append(field(source, "compression_config", dict, {}))
    if (path := checkpoint.headers.folder / "hf_quant_config.json").is_file():
        configs.append({"quant_method": "modelopt", **read_object(path)})
    # The older tools wrote only these.
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if (path := checkpoint.headers.folder / name).is_file():
            own = {"quant_method": method} | read_object(path)
            same = [c for c in configs if c.get("quant_method") == own["quant_method"]]
            configs = [c for c in configs if c not in same] + [own | c for c in same or [{}]]
    configs = [schemes.without_auto_round(config) for config in configs if config]
    return [(_producer_of(config), config) for config in configs]


def _producer_of(config: Json) -> str:
    method = field(config, "quant_method", str, "").lower().replace("_", "-")
    if tool := _REFUSED.get(method or str(config.get("method"))):
        raise refusal_of(tool)
    if method.startswith("modelopt") or "quant_algo" in config or "quantization" in config:
        return "modelopt"
    if not method and "config_groups" in config:
        return "compressed-tensors"
    if not method and config.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if method == "fpx":
        raise ValueError("the config is of a model that fpx has quantized, but the file is not")
    if method in ("deepseek", "gpt-oss") or _METHODS.get(method, method) not in _READERS:
        raise ValueError(f"the config's quant_method {method!r} is not supported")
    return _METHODS.get(method, method)


def _settle(claims: set[str], asked: str | None) -> str | None:
    # Many tools write DeepSeek's config, so it contradicts none of them.
    firm = claims - {"deepseek"}
    found = " and ".join(sorted(firm))
    if asked is not None and firm and asked not in firm:
        raise ValueError(f"producer is {asked!r}, but the config or the file says {found}")
    if asked is None and len(firm) > 1:
        raise ValueError(f"the config and the file point to {found}; choose with producer=")
    return asked or next(iter(firm or claims), None)
