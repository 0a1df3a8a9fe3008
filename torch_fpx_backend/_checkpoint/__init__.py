"""Saves models, and loads our checkpoints and those of other tools."""

from .loading import load_
from .saving import save

__all__ = ["load_", "save"]
