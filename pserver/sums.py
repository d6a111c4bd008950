"""Adding up a few numbers over all servers in the middle of a step, as norm clipping needs.

Server 0 fetches the others' parts and adds them in order, and they fetch the total from it. So
every wait is a call to one server, which ends if that server dies or its training fails.
"""

import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import PeerLost
from headrace.core.rpc import Stub
from headrace.proto import sums_pb2 as pb

SUMS = pb.DESCRIPTOR.services_by_name["Sums"]
_POLL_SECONDS = 0.1  # How soon a caller hears that there will be no answer.


class ShardSums:
    def __init__(
        self, server: int, servers: int, generation: int, model: int, connect: Callable[[int], Stub]
    ) -> None:
        self._server, self._servers, self._peer = server, servers, cache(connect)
        self._of = {"generation": generation, "model": model}
        # One offer is enough: no server can finish the next sum until all have fetched this one.
        self._serial, self._offer = 0, np.empty(0)
        self._changed = threading.Condition()

    def all_sum(self, part: HostArray) -> HostArray:
        serial = self._serial + 1
        if self._server != 0:
            self._publish(serial, part.copy())
            return self._fetch(0, serial, len(part))
        total = part.copy()
        for server in range(1, self._servers):
            total += self._fetch(server, serial, len(part))
        self._publish(serial, total)
        return total

    def answer(self, serial: int, has_ended: Callable[[], bool]) -> pb.SumReply:
        with self._changed:
            while self._serial < serial and not has_ended():
                self._changed.wait(_POLL_SECONDS)
            if self._serial != serial:
                raise PeerLost(f"server {self._server} did not reach the same step")
            return pb.SumReply(values=self._offer)

    def _publish(self, serial: int, values: HostArray) -> None:
        with self._changed:
            self._serial, self._offer = serial, values
            self._changed.notify_all()

    def _fetch(self, server: int, serial: int, size: int) -> HostArray:
        values = np.array(self._peer(server).call("Fetch", serial=serial, **self._of).values)
        if len(values) != size:
            raise PeerLost(f"server {server} has {len(values)} norms, and not {size}")
        return values
