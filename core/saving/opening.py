"""Opening saved weights, whichever of the two forms they have."""

from contextlib import AbstractContextManager
from pathlib import Path

from headrace.core.saving.folder import MANIFEST, open_model
from headrace.core.saving.saved import Saved
from headrace.core.saving.weights import open_weights

WEIGHTS = "weights.safetensors"


def open_saved(path: Path) -> AbstractContextManager[Saved]:
    """A file, or a folder. If that holds both an export and saved variables, it is the latter."""
    if not path.is_dir():
        return open_weights(path)
    is_export = (path / MANIFEST).exists() and not (path / WEIGHTS).exists()
    return open_model(path) if is_export else open_weights(path / WEIGHTS)
