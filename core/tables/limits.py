"""When a table makes rows and when it drops them.

Ids are hashed into buckets, whose number depends on the limits alone. Each bucket has its share of
a cap and is held whole by one server, so no decision depends on how many servers there are.
"""

from dataclasses import dataclass, fields

import numpy as np

from headrace.core.errors import RuleError

MOST_BUCKETS = 256
MOST_PENDING = 1 << 22
_SMALLEST_SHARE = 1024  # With fewer rows each, some buckets would be full long before the table.


@dataclass(frozen=True)
class Limits:
    admit_after: int = 1  # The number of steps that must use an id before it has a row.
    evict_after: int | None = None  # The number of idle steps after which it has none again.
    max_rows: int | None = None
    max_pending: int | None = None  # The most ids whose steps are being counted.

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
            if value is not field.default and not (whole and 1 <= value < 1 << 62):
                raise RuleError(f"{field.name} must be a whole number from 1 up, not {value!r}")
        if self.max_pending and self.admit_after == 1:
            raise RuleError("max_pending bounds the ids that wait for admit_after, which is 1")

    @property
    def pending_cap(self) -> int | None:
        if self.admit_after == 1:
            return None
        return self.max_pending or max(self.max_rows or 0, MOST_PENDING)

    @property
    def buckets(self) -> int:
        caps = [cap // _SMALLEST_SHARE for cap in (self.max_rows, self.pending_cap) if cap]
        return max(min([MOST_BUCKETS, *caps]), 1)
