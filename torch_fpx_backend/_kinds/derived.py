"""A quantized module whose class is derived from the one that it had.

It keeps that class's name and methods, so that a subclass's own forward still runs, and libraries
that look for the class still find it.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from .._base.form import Form
from .._formats.packed_weight import PackedWeight
from .._layer.holder import Holder


class Derived(Holder):
    _dense: ClassVar[type[nn.Module]]
    _replaced: ClassVar[type[nn.Module]]  # the class whose forward ours takes the place of

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(layer)(...)` builds a dense layer, as PEFT expects for a convolution's adapter."""
        return cls._dense(*args, **kwargs) if args or kwargs else object.__new__(cls)

    @staticmethod
    def _class_to_replace(dense: type[nn.Module]) -> type[nn.Module]:
        raise NotImplementedError

    @staticmethod
    def _dense_forms(layer: Any) -> dict[str, Form]:
        raise NotImplementedError

    @classmethod
    def _further_state(cls, layer: Any) -> dict[str, Any]:
        return {}

    @classmethod
    def _take_weights(
        cls, layer: nn.Module, weights: Mapping[str, PackedWeight], dtype: torch.dtype | None = None
    ) -> None:
        kind: type[Holder]
        if isinstance(layer, Holder):
            forms, kind = layer._forms, type(layer)
        else:
            forms = cls._dense_forms(layer)
            kind = derive(cls, type(layer), tuple(forms))
        cls._hold(layer, kind, weights, dtype, _forms=forms, **cls._further_state(layer))

    def _dense_class(self) -> type[nn.Module]:
        return self._dense

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle finds a class by its name, which here is the dense class's."""
        kind = next(base for base in type(self).__bases__ if issubclass(base, Derived))
        return restore, (kind, self._dense, self._attributes), self.__getstate__()


_classes: dict[object, type[Derived]] = {}


def restore(kind: type[Derived], dense: type[nn.Module], attributes: tuple[str, ...]) -> Derived:
    """Pickles name this function, so it must not move."""
    return object.__new__(derive(kind, dense, attributes))


def derive(
    kind: type[Derived], dense: type[nn.Module], attributes: tuple[str, ...]
) -> type[Derived]:
    """Always the same class, so that compiled code serves every layer of it."""
    if (known := _classes.get((kind, dense, attributes))) is not None:
        return known
    replaced = kind._class_to_replace(dense)
    # In this order, a subclass's super().forward() reaches ours.
    bases = (kind, dense) if dense is replaced else (dense, kind, replaced)
    members = {"_dense": dense, "_replaced": replaced, "_attributes": attributes}
    new = type(dense.__name__, bases, members | {name: _weight(name) for name in attributes})
    return _classes.setdefault((kind, dense, attributes), new)


def _weight(attribute: str) -> property:
    return property(lambda layer: layer._weight(attribute))
