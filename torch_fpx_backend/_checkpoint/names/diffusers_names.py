"""Runs the mappings of diffusers' from_single_file, from a model's original names to diffusers'."""

from typing import Any

from torch import Tensor

from ..._base.optional import in_one_line, need
from ..places import Places
from .transformers_names import without_ignored

PREFIX = "model.diffusion_model."


def from_single_file(tensors: dict[str, Tensor], places: Places) -> dict[str, Tensor]:
    model: Any = places.modules[""]
    needed = {name for name, place in places.tensors.items() if place.is_persistent}
    library = need("diffusers.loaders.single_file_model")
    kind = library._get_single_file_loadable_mapping_class(type(model))
    choices = [tensors]
    # A whole pipeline's file has the denoiser under this prefix.
    if inner := {k.removeprefix(PREFIX): v for k, v in tensors.items() if k.startswith(PREFIX)}:
        choices.append(inner)

    def best() -> dict[str, Tensor]:
        return max(choices, key=lambda each: len(needed & each.keys()))

    failure, is_mapped = None, best().keys() <= needed
    # Some mappings need the prefix, and some do not expect it.
    for given in (inner, tensors, {PREFIX + k: v for k, v in (inner or tensors).items()}):
        if not kind or not given or is_mapped or needed <= best().keys():
            continue
        mapping = library.SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"]
        try:
            with in_one_line(f"diffusers cannot map its tensors to a {kind}", ValueError):
                choices.append(mapping(checkpoint=dict(given), config=dict(model.config)))
        except ValueError as error:
            failure = failure or error
    if failure and 2 * len(needed & best().keys()) < len(best()):
        raise failure
    return without_ignored(best(), places)
