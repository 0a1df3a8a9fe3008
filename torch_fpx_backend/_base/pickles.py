"""What a pickle of a packed weight calls. It is here so that torch.load can know it early."""

import importlib
from typing import Any


def restore_weight(is_parameter: bool, *parts_and_description: Any) -> Any:
    """Pickles name this function, so it must not move."""
    module = importlib.import_module(".._weight", __package__)
    weight = module.standalone(*parts_and_description)
    return importlib.import_module("torch.nn").Parameter(weight, False) if is_parameter else weight
