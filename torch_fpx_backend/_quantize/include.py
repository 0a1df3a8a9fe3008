"""Reads `include=`: the kinds of module to quantize, and the format of each."""

from collections.abc import Iterable

from .._base.form import KINDS
from .._formats.groups import with_group_size
from .._native import DEFAULT_FORMAT, core, find_format

DEFAULT_KINDS = ("linear", "experts")
FEWEST_EMBEDDING_BITS = 6


def formats_by_kind(
    include: Iterable[str], format: str, group_size: int | None
) -> dict[str, core.Format]:
    usual = with_group_size(format, group_size)
    entries = [*include] if isinstance(include, list | tuple | set | frozenset) else []
    if not entries or not all(isinstance(entry, str) for entry in entries):
        raise ValueError(f"include must be a list of some of {', '.join(KINDS)}, not {include!r}")
    named: dict[str, str] = {}
    for entry in entries:
        kind, _, own = entry.partition("=")
        if kind not in KINDS:
            raise ValueError(f"include has {entry!r}, and the kinds are {', '.join(KINDS)}")
        if named.setdefault(kind, own) != own:
            raise ValueError(f"include has two formats for {kind}")
    formats = {kind: find_format(own) if own else usual for kind, own in named.items()}
    # Nothing averages out the error of a looked-up row. Alone, embeddings are what `format` names.
    if named.get("embedding") == "" and len(named) > 1 and usual.bits < FEWEST_EMBEDDING_BITS:
        formats["embedding"] = find_format(DEFAULT_FORMAT)
    return formats


def kinds_with_own_format(include: Iterable[str]) -> set[str]:
    return {kind for kind, _, own in (entry.partition("=") for entry in include) if own}
