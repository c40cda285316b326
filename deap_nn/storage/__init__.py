"""Models as JSON files that contain no code. docs/file-format.md defines them."""

from deap_nn.storage.files import load, save

__all__ = ["load", "save"]
