"""The mode and options that torch.compile passes on, unchecked."""

import difflib
from dataclasses import dataclass
from typing import Any, get_origin

from .._torch_private import inductor_mode_options, inductor_option_types


@dataclass(frozen=True)
class Options:
    strict: bool
    inductor: dict[str, Any]


def parse_options(mode: str | None, options: dict[str, Any] | None) -> Options:
    inductor = inductor_mode_options(mode or "default")
    given = dict(options or {})
    strict = given.pop("strict", False)
    if not isinstance(strict, bool):
        raise ValueError(f"the option 'strict' is True or False, not {strict!r}")

    known = inductor_option_types() if given else {}
    for name, value in given.items():
        key = str(name).replace("-", "_")
        if key not in known:
            close = difflib.get_close_matches(str(name), ["strict", *known], n=1)
            hint = f"did you mean {close[0]!r}?" if close else "there are 'strict' and Inductor's"
            raise ValueError(f"unknown option {name!r}; {hint}")
        # As in Inductor's own check, a union or a generic type is taken on trust.
        if get_origin(known[key]) is None and not isinstance(value, known[key]):
            raise ValueError(f"the option {name!r} must be {known[key].__name__}, not {value!r}")
        inductor[key] = value
    return Options(strict, inductor)
