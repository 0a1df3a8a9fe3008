"""Turns what names a model into a local file or folder, downloading only what is needed."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from .._base.messages import some
from .._base.optional import in_one_line, need
from .._base.paths import as_path
from .._checkpoint.folders import GGUF_SHARD, SavedName, gguf_models

_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(/(?P<path>[^:]+))?(:(?P<tag>[\w.-]+))?")
FILE_SUFFIXES = (".gguf", ".safetensors")


def resolve(source: str | os.PathLike[str], with_weights: bool = True) -> Path:
    """A name on the hub is OWNER/REPO, with a file or subfolder after it, or with :TYPE of GGUF."""
    path = as_path(source)
    if path.exists():
        return path
    found = _ON_HUB.fullmatch(source) if isinstance(source, str) else None
    is_local = not found or (path.parent.is_dir() and path.suffix in (*FILE_SUFFIXES, ".json"))
    if found is None or is_local or found["repo"].endswith(FILE_SUFFIXES) or ".." in path.parts:
        raise ValueError(f"{source}: there is no such file or folder")
    hub, repo, inner = need("huggingface_hub"), found["repo"], (found["path"] or "").strip("/")
    is_file = inner.endswith((*FILE_SUFFIXES, ".json"))
    place = os.path.dirname(inner) if is_file else inner  # noqa: PTH120
    with in_one_line(f"{source} is no file or folder, and cannot be downloaded", OSError):
        configs = [glob.escape(f"{place}/".lstrip("/")) + "*config.json", "model_index.json"]
        snapshot = Path(hub.snapshot_download(repo, allow_patterns=configs))
        if not with_weights:
            return snapshot / inner
        if not inner and not found["tag"] and (snapshot / "model_index.json").is_file():
            return Path(need("diffusers").DiffusionPipeline.download(repo, revision=snapshot.name))
        names = _list_files(repo, snapshot)
    entry, wanted = _choose(str(source), names, inner, is_file, found["tag"])
    with in_one_line(f"cannot download {source}", OSError):
        for name in sorted(wanted):
            hub.hf_hub_download(repo, name, revision=snapshot.name)
    return snapshot / entry


def _list_files(repo: str, snapshot: Path) -> list[str]:
    hub = need("huggingface_hub")
    try:
        return [*hub.list_repo_files(repo, revision=snapshot.name)]
    except Exception:  # Each version of the hub has its own errors for being offline.
        # Loading will name any shard or tensor that the cache lacks.
        cached = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.*")]
        if not any(name.endswith((*FILE_SUFFIXES, ".bin")) for name in cached):
            raise
        return cached


def _choose(
    source: str, names: Collection[str], inner: str, is_file: bool, tag: str | None
) -> tuple[str, set[str]]:
    """The file or folder to open, and the files that it needs."""
    if is_file and inner not in names:
        raise ValueError(f"{source}: the repository has no such file")
    beside = {name for name in names if os.path.dirname(name) == inner}  # noqa: PTH120
    if not is_file and not tag:
        saved = {name: SavedName.parse(PurePosixPath(name).name) for name in beside}
        usual = {name for name, each in saved.items() if each and not each.variant}
        for suffix, among in ((".safetensors", usual), (".bin", usual), (".safetensors", beside)):
            if weights := {name for name in among if suffix in name}:
                return inner, weights
    models = {inner}
    if not is_file:
        models = gguf_models(name for name in names if name.startswith(f"{inner}/".lstrip("/")))
        typed = re.compile(rf"(^|[-_./]){re.escape(tag or '')}(-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
        chosen = {name for name in models if not tag or typed.search(name)}
        if len(chosen) != 1:
            advice = "name one, as in OWNER/REPO/FILE or OWNER/REPO:Q4_K_M"
            found = f"{some(chosen or models)}; {advice}" if models else "no weights of that kind"
            raise ValueError(f"{source}: the repository has {found}")
        models = chosen
    (entry,) = models
    stem = GGUF_SHARD.sub("", entry)
    return entry, {name for name in names if GGUF_SHARD.sub("", name) == stem}
