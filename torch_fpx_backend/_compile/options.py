"""The mode and options that torch.compile passes on, unchecked."""

import difflib
from dataclasses import dataclass
from typing import Any

from .._torch_private import inductor_mode_options, inductor_option_names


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

    known = inductor_option_names() if given else []
    for name, value in given.items():
        if str(name).replace("-", "_") not in known:
            close = difflib.get_close_matches(str(name), ["strict", *known], n=1)
            hint = f"did you mean {close[0]!r}?" if close else "there are 'strict' and Inductor's"
            raise ValueError(f"unknown option {name!r}; {hint}")
        inductor[name.replace("-", "_")] = value
    return Options(strict, inductor)
