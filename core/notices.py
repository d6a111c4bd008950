"""Telling the user what is going on. Standard output belongs to the script."""

import sys
import time
from contextlib import suppress
from pathlib import Path

logs: list[Path] = []  # Files that get a dated copy.


def say(text: object) -> None:
    with suppress(OSError):  # A closed terminal or a full disk must not stop the job.
        print(f"headrace: {text}", file=sys.stderr, flush=True)
        for log in logs:
            with log.open("a") as file:
                print(time.strftime("%F %T"), text, file=file)
