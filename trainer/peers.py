"""Work that each trainer does a part of, and whose outcome all of them must know."""

from collections.abc import Callable

from headrace.core.errors import ProgramError

_MOST_BYTES = 64 << 20  # In one message.


class Peers:
    def __init__(
        self, rank: int = 0, size: int = 1, joined: Callable[[bytes], bytes] = bytes
    ) -> None:
        self.rank, self.size, self._joined = rank, size, joined
        self._shared: Exception | None = None

    def gather(self, work: Callable[[], bytes | None]) -> list[bytes]:
        """What `work` returns on each rank. Bad input on any rank raises on all, so they stay in
        step even if the script catches the error."""
        if self.size == 1:
            return [work() or b""]
        own = None
        try:
            outcome = b"\0" + (work() or b"")
        except ProgramError as error:
            if error is self._shared:  # `work` has gathered too, and all have heard of it there.
                raise
            own = error
            outcome = error.as_text().encode()
        outcomes = self._exchange(outcome)
        if failed := next((x for x in outcomes if x[0]), None):
            self._shared = own or ProgramError.from_text(failed.decode())
            raise self._shared
        return [x[1:] for x in outcomes]

    def once(self, work: Callable[[], None]) -> None:
        """Rank 0 does it, and the others wait."""
        self.gather(work if self.rank == 0 else bytes)

    def _exchange(self, content: bytes) -> list[bytes]:
        found = [bytearray() for _ in range(self.size)]
        left, more = memoryview(content), True
        while more:
            joined = memoryview(self._joined(len(left).to_bytes(8, "little") + left[:_MOST_BYTES]))
            left, more = left[_MOST_BYTES:], False
            for whole in found:
                remaining = int.from_bytes(joined[:8], "little")
                end = 8 + min(remaining, _MOST_BYTES)
                whole += joined[8:end]
                joined, more = joined[end:], more or remaining > _MOST_BYTES
        return list(map(bytes, found))
