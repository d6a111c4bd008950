"""`headrace inspect`: listing and verifying checkpoints, also those of a running job."""

from datetime import datetime
from pathlib import Path
from typing import Any

from headrace.core.checkpoint.journal import described
from headrace.core.checkpoint.manifest import Damaged, saved_rows
from headrace.core.checkpoint.reading import Checkpoint
from headrace.core.checkpoint.store import is_checkpoint, stores_in


def inspect(path: Path) -> list[dict[str, Any]]:
    """Oldest first. `path` is a job's folder, one model's, or a checkpoint."""
    while True:
        paths = [path] if is_checkpoint(path) else [p for s in stores_in(path) for p in s.whole()]
        entries = [entry for entry in map(_entry, paths) if entry]
        if entries:  # Otherwise the job has replaced them all in the meantime.
            return entries


def _entry(path: Path) -> dict[str, Any] | None:
    try:
        checkpoint = Checkpoint(path)
        checkpoint.verify()
        records = checkpoint.journal().records
    except Damaged as damage:
        return {"path": str(path), "damage": str(damage)} if path.exists() else None
    manifest = checkpoint.manifest
    return {
        "path": str(path),
        "damage": None,
        "step": manifest.step,
        "time": datetime.fromtimestamp(manifest.time).astimezone().isoformat(" ", "seconds"),
        "bytes": sum(part.bytes for part in manifest.parts),
        "last_call": described(records[-1].call) if records else None,
        "call_finished": not records or records[-1].finished,
        "seed": manifest.model.seed,
        "environment": dict(sorted(manifest.environment.items())),
        "tensors": [
            {"name": t.name, "dtype": t.dtype, "shape": list(t.shape), "parameter": t.is_parameter}
            | ({"rows": saved_rows(manifest, t.name)} if t.buckets else {})
            for t in manifest.model.tensors
        ],
    }
