"""TensorBoard's event files. Its own writers take most of a second to import."""

import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import google_crc32c

from headrace.proto.events_pb2 import Event, SessionLog, Summary


class Board:
    """A new file, which has TensorBoard forget what earlier ones say from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        now, start = time.time(), SessionLog(status=SessionLog.START)
        self._path = folder / f"events.out.tfevents.{len(list(folder.iterdir())):06d}"
        version = Event(wall_time=now, file_version="brain.Event:2")
        self.append([version, Event(wall_time=now, step=first_step, session_log=start)])

    def append(self, events: Iterable[Event]) -> None:
        with self._path.open("ab") as file:
            for data in (event.SerializeToString() for event in events):
                file.write(_checked(struct.pack("<Q", len(data))) + _checked(data))


def scalars(moment: float, step: int, values: Mapping[str, float | None]) -> Event:
    known = [Summary.Value(tag=tag, simple_value=x) for tag, x in values.items() if x is not None]
    return Event(wall_time=moment, step=step, summary=Summary(value=known))


def _checked(data: bytes) -> bytes:
    """With the masked checksum of the TFRecord format."""
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
