"""An embedding and its head that share a packed weight, in transformers' list of tied weights.

That list names dense weights, and transformers looks them up as parameters while it loads.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.form import layer_name, part_names
from .._checkpoint.contents import attribute_of, owner_of
from .._kinds.recognize import forms_of, obstacle_to_take_over
from .._layer.holder import Holder
from .._quantize.layer_choice import quantized_weights
from .loading import make_empty


class Loading:
    """Changes the model's list for as long as it loads."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._declared: dict[str, str] = {**model.all_tied_weights_keys}
        self._suspended: dict[str, str] = {}

    def suspend(self, packed: Iterable[str]) -> None:
        """Takes out the ties of these weights."""
        names, ties = {*packed}, self._model.all_tied_weights_keys
        for alias, source in self._declared.items():
            if alias in names or source in names:
                self._suspended[alias] = source
                ties.pop(alias, None)

    def share_stored(
        self, packed: Mapping[str, Holder], stored: Callable[[], dict[str, list[Tensor]]]
    ) -> None:
        """Has transformers tie the codes and scales. A head that is stored apart leaves its tie.

        `stored` gives the checkpoint's names, each with its codes and scales if it has them.
        """
        self.suspend(packed)
        names = stored() if self._suspended else {}
        for source in dict.fromkeys(self._suspended.values()):
            keys = [source, *(k for k, v in self._declared.items() if v == source)]
            dense = [key for key in keys if key in names and key not in packed]
            absent = [key for key in keys if key not in names]
            first, *others = filter(names.__contains__, keys)
            if first in dense:
                self._tie([*dense, *absent], lambda key: (key,))
                continue
            self._tie(dense, lambda key: (key,))
            others = [key for key in others if key not in dense]
            for key in absent:
                layer = self._model.get_submodule(owner_of(key))
                if not _can_share(layer, key, packed[first]):
                    raise ValueError(f"{layer_name(key)} cannot share the quantized {first}")
                if not isinstance(layer, Holder):
                    make_empty([layer], packed[first].format)
            # transformers would compare the codes and the scales apart, and might tie only one.
            alike = [
                key
                for key in others
                if packed[key].format == packed[first].format
                and all(map(torch.equal, names[key], names[first]))
            ]
            self._tie([first, *alike, *absent], part_names)

    def _tie(self, keys: list[str], parameters_of: Callable[[str], Iterable[str]]) -> None:
        for key in keys[1:]:
            pairs = zip(parameters_of(key), parameters_of(keys[0]), strict=True)
            self._model.all_tied_weights_keys.update(pairs)

    def restore(self) -> None:
        """Puts back the ties that still hold."""
        ties = self._model.all_tied_weights_keys
        packed = quantized_weights(self._model) if self._suspended else {}
        for alias, source in self._suspended.items():
            for part in part_names(alias):
                ties.pop(part, None)
            if _are_tied(packed.get(alias), packed.get(source)):
                ties[alias] = source


def _can_share(layer: nn.Module, key: str, holder: Holder) -> bool:
    form, other = forms_of(layer).get(attribute_of(key)), holder._forms.get("weight")
    if form is None or other is None or not (form.is_matrix and other.is_matrix):
        return False
    return form.shape == other.shape and (
        isinstance(layer, Holder) or not obstacle_to_take_over(layer)
    )


def _are_tied(first: Holder | None, second: Holder | None) -> bool:
    if first is None or second is None:
        return False
    # Offloading may give each its own empty codes.
    is_offloaded = first._codes().is_meta and first._tie is not None and first._tie is second._tie
    return is_offloaded or first._codes() is second._codes()


def without_aliases(model: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers leaves out a tied weight's other names, but does not know its parts."""
    packed = quantized_weights(model)
    aliases = {
        name
        for alias, source in getattr(model, "all_tied_weights_keys", {}).items()
        if source in stored and _are_tied(packed.get(alias), packed.get(source))
        for name in (alias, *part_names(alias))
    }
    return {key: tensor for key, tensor in stored.items() if key not in aliases}
