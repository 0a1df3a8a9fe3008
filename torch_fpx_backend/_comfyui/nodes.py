"""The nodes. The attributes in capitals are how ComfyUI learns their inputs and outputs."""

from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
from comfy_api.torch_helpers import set_torch_compile_wrapper

from .loading import files_of, load_diffusion_model, load_text_encoder
from .packing import AUTO

_NONE = "none"
_FORMATS = (
    *(AUTO, "fp6_e2m3", "fp6_e3m2", "fp8_e4m3", "int8", "fp5_e2m2_g32"),
    *("nvfp4", "mxfp4", "int4", "int4_g32_zp"),
)
_FORMAT_TIP = "auto keeps the values of a quantized file, and gives a dense one fp6_e2m3."
_FORMAT = ([*_FORMATS], {"tooltip": _FORMAT_TIP})

# ComfyUI's own lists of these folders leave out GGUF files.
for _folder in ("diffusion_models", "text_encoders"):
    _paths, _ = folder_paths.folder_names_and_paths[_folder]
    folder_paths.folder_names_and_paths[f"fpx_{_folder}"] = (
        _paths,
        {".safetensors", ".sft", ".gguf"},
    )


def _path(folder: str, name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(folder, name))


class LoadDiffusionModel:
    DESCRIPTION = "Loads a dense, fp8 or GGUF diffusion model with packed low-bit weights."
    CATEGORY, FUNCTION, RETURN_TYPES = "fpx", "run", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tip = "8-bit activations are faster and less exact. RDNA2 and RDNA3 have only int8."
        inputs = {
            "file": (folder_paths.get_filename_list("fpx_diffusion_models"),),
            "format": _FORMAT,
            "activations": ([_NONE, "fp8", "int8"], {"tooltip": tip}),
            "compile": ("BOOLEAN", {"default": False, "tooltip": "The first run takes minutes."}),
        }
        return {"required": inputs}

    def run(self, file: str, format: str, activations: str, compile: bool) -> tuple[Any]:
        kind = None if activations == _NONE else activations
        patcher = load_diffusion_model(_path("fpx_diffusion_models", file), format, kind)
        if compile:
            set_torch_compile_wrapper(patcher, backend="fpx", options={"activations": kind})
        return (patcher,)


class LoadTextEncoder:
    DESCRIPTION = "Loads up to four dense, fp8 or GGUF text encoders with packed low-bit weights."
    CATEGORY, FUNCTION, RETURN_TYPES = "fpx", "run", ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = folder_paths.get_filename_list("fpx_text_encoders")
        kinds = [kind.name.lower() for kind in comfy.sd.CLIPType]
        return {
            "required": {"file": (files,), "type": (kinds,), "format": _FORMAT},
            "optional": {f"file_{number}": ([_NONE, *files],) for number in (2, 3, 4)},
        }

    def run(self, file: str, type: str, format: str, **more: str) -> tuple[Any]:
        names = [file, *(more[key] for key in sorted(more) if more[key] != _NONE)]
        paths = [_path("fpx_text_encoders", name) for name in names]
        return (load_text_encoder(paths, type, format),)


class _Save:
    CATEGORY, FUNCTION, RETURN_TYPES, OUTPUT_NODE = "fpx", "run", (), True
    _socket: str
    _folder: str  # in the output folder, where ComfyUI also looks for models

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        prefix = ("STRING", {"default": f"{cls._folder}/fpx"})
        return {"required": {cls._socket.lower(): (cls._socket,), "filename_prefix": prefix}}

    def run(self, filename_prefix: str, model: Any = None, clip: Any = None) -> dict[str, Any]:
        output = folder_paths.get_output_directory()
        for file in files_of(clip.patcher if model is None else model):
            folder, name, number, *_ = folder_paths.get_save_image_path(filename_prefix, output)
            file.save(Path(folder, f"{name}_{number:05}_.safetensors"))
        return {}


class SaveDiffusionModel(_Save):
    DESCRIPTION = "Saves a packed model, which the fpx loader then opens without quantizing."
    _socket, _folder = "MODEL", "diffusion_models"


class SaveTextEncoder(_Save):
    DESCRIPTION = "Saves packed text encoders, one file for each that was loaded."
    _socket, _folder = "CLIP", "clip"


_NODES = {
    LoadDiffusionModel: "Load Diffusion Model (fpx)",
    LoadTextEncoder: "Load Text Encoder (fpx)",
    SaveDiffusionModel: "Save Diffusion Model (fpx)",
    SaveTextEncoder: "Save Text Encoder (fpx)",
}
NODE_CLASS_MAPPINGS = {f"Fpx{node.__name__}": node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {f"Fpx{node.__name__}": title for node, title in _NODES.items()}
