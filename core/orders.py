"""What an operator has asked of a job. It is in no checkpoint, so it never rolls back."""

import math
from collections.abc import Sequence

from google.protobuf import json_format

from headrace.core.errors import JobError
from headrace.core.files import write_whole
from headrace.core.job import JobFolder
from headrace.core.optimizer.rates import RATE_OVERRIDE, rate_in_force
from headrace.core.scope import Scope
from headrace.proto.orders_pb2 import RateChange, Standing

_FILE = "orders.json"


def read_orders(folder: JobFolder) -> Standing:
    try:
        return json_format.Parse((folder.path / _FILE).read_bytes(), Standing())
    except FileNotFoundError:
        return Standing()
    except (json_format.ParseError, UnicodeError):
        raise JobError(
            f"{folder.path / _FILE} is damaged; delete it, which drops any pause and set-lr"
        ) from None


def write_orders(folder: JobFolder, orders: Standing) -> None:
    try:
        write_whole(folder.path / _FILE, json_format.MessageToJson(orders), synced=True)
    except OSError as error:
        raise JobError(f"cannot write {folder.path / _FILE}: {error.strerror}") from None


def with_rate(orders: Standing, change: RateChange) -> list[RateChange]:
    """The newest order wins, also over those that a job which has rolled back is yet to reach."""
    kept = [c for c in orders.rates if c.model != change.model or c.step < change.step]
    return [*kept, change]


def reminders(orders: Standing) -> list[str]:
    """For a job that starts under orders from an earlier run."""
    latest = {change.model: change for change in orders.rates}.values()
    rates = [
        f"from step {c.step} the learning rate is {c.rate:g}, until `headrace admin reset-lr`"
        for c in latest
        if c.HasField("rate")
    ]
    return ["the job is paused, until `headrace admin resume`"] * orders.paused + rates


class Override:
    """Gives each step the rate that was ordered for it, also when it is repeated."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._changes: Sequence[RateChange] = ()
        self._written: float | None = None

    def follow(self, orders: Standing, model: int) -> None:
        self._changes = [change for change in orders.rates if change.model == model]

    def at(self, step: int) -> float | None:
        """None where the script's own rate holds."""
        for change in reversed(self._changes):
            if change.step <= step:
                return change.rate if change.HasField("rate") else None
        return None

    def next_rate(self, step: int) -> float | None:
        """That of the step to come, if it is ordered, or else the last that was used."""
        ordered = self.at(step)
        return rate_in_force(self._scope) if ordered is None else ordered

    def prepare(self, step: int) -> None:
        if (rate := self.at(step)) != self._written:
            self._scope.tensors[RATE_OVERRIDE].set([math.nan if rate is None else rate])
            self._written = rate
