"""The mode and options that torch.compile passes on, unchecked."""

import difflib
from dataclasses import dataclass
from typing import Any, get_origin

from .._torch_private import inductor_mode_options, inductor_option_types

_OWN = ("strict", "fuse", "activations")


@dataclass(frozen=True)
class Options:
    strict: bool
    fuse: bool
    activations: str | None
    inductor: dict[str, Any]

    @property
    def autotune(self) -> bool:
        return bool(self.inductor.get("max_autotune"))


def parse_options(mode: str | None, options: dict[str, Any] | None) -> Options:
    inductor = inductor_mode_options(mode or "default")
    given = dict(options or {})
    strict, fuse = _take_switch(given, "strict", False), _take_switch(given, "fuse", True)
    activations = given.pop("activations", None)
    if activations not in (None, "fp8", "int8"):
        raise ValueError(f"the option 'activations' is 'fp8', 'int8' or None, not {activations!r}")

    known = inductor_option_types() if given else {}
    for name, value in given.items():
        key = str(name).replace("-", "_")
        if key not in known:
            close = difflib.get_close_matches(str(name), [*_OWN, *known], n=1)
            others = f"there are {', '.join(map(repr, _OWN))} and Inductor's"
            hint = f"did you mean {close[0]!r}?" if close else others
            raise ValueError(f"unknown option {name!r}; {hint}")
        # As in Inductor's own check, a union or a generic type is taken on trust.
        if get_origin(known[key]) is None and not isinstance(value, known[key]):
            raise ValueError(f"the option {name!r} must be {known[key].__name__}, not {value!r}")
        inductor[key] = value
    return Options(strict, fuse, activations, inductor)


def _take_switch(given: dict[str, Any], name: str, default: bool) -> bool:
    value = given.pop(name, default)
    if not isinstance(value, bool):
        raise ValueError(f"the option {name!r} is True or False, not {value!r}")
    return value
