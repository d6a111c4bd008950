"""Asking a running job about itself, and giving it orders."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.credentials import Credentials
from headrace.core.errors import JobError, PeerLost
from headrace.core.job import JobFolder, own_credentials
from headrace.core.notices import say

if TYPE_CHECKING:
    from headrace.core.rpc import Stub
    from headrace.pserver.queries import Query

AnyPath = str | os.PathLike[str]
PATIENCE_SECONDS = 4
MOST_ROWS = 1_000_000
_RETRY_SECONDS = 0.2
RESTART_SECONDS = 60  # A launcher that was killed still seems to be running, so waits must end.


class Admin:
    """Each command of `headrace admin` is a method, which returns what `--json` prints.

    With `job_dir` it follows the job through its restarts. With `endpoint` it asks that server,
    with the credentials of `job_dir` or those beside `token_file`.
    """

    def __init__(
        self,
        job_dir: AnyPath | None = None,
        *,
        endpoint: str | None = None,
        token_file: AnyPath | None = None,
    ) -> None:
        if job_dir is None and endpoint is None:
            raise ValueError("give the job's folder (--job-dir), or an --endpoint")
        self._folder = None if job_dir is None else JobFolder(Path(job_dir).expanduser())
        self._endpoint = endpoint
        self._token_file = None if token_file is None else Path(token_file).expanduser()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in queries():
            raise AttributeError(f"there is no query {name!r}, only {', '.join(queries())}")
        query = queries()[name]
        method = update_wrapper(partial(self._ask, query), query.function, updated=())
        method.__signature__ = query.signature  # type: ignore[attr-defined]
        return method

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *queries()]

    def get(self, name: str, rows: Iterable[int] | None = None) -> HostArray:
        """A parameter or a tensor of the optimizer's state, or those rows of it, at one step."""
        return self.get_with_step(name, rows)[0]

    def get_with_step(self, name: str, rows: Iterable[int] | None = None) -> tuple[HostArray, int]:
        wanted = [] if rows is None else _listed(rows)
        with self._connected() as stub:
            rectangles = stub.stream("Get", name=name, rows=wanted)
            first = next(rectangles)
            values = np.empty(first.shape, first.dtype)
            matrix = values.reshape(len(values), -1)
            for part in rectangles:
                data = np.frombuffer(part.data, values.dtype).reshape(len(part.places), -1)
                columns = slice(part.first_column, part.first_column + data.shape[1])
                matrix[np.asarray(part.places), columns] = data
        return values, first.step

    def may_be_running(self) -> bool:
        """False once the launcher has ended. Until then a silent job is starting, or restarting."""
        return not self._folder or self._folder.is_supervised

    def wait_for_server(self) -> None:
        """Give the job in `job_dir` up to a minute to start or restart."""
        deadline = time.monotonic() + RESTART_SECONDS
        for attempt in count():
            if self._endpoint or not (self._folder and self._folder.is_supervised):
                return
            if time.monotonic() > deadline:
                return
            with suppress(PeerLost), self._connected():
                return
            if not attempt:
                say(f"waiting for the job in {self._folder.path}, which is starting or restarting")
            time.sleep(_RETRY_SECONDS)

    def _ask(self, query: Query, /, *args: Any, **options: Any) -> Any:
        from headrace.pserver.queries import from_value

        fields = query.signature.bind(*args, **options).arguments
        if query.is_order:
            self.wait_for_server()
        with self._connected() as stub:
            timeout = None if query.slow else PATIENCE_SECONDS
            return from_value(stub.call(query.method, timeout, **fields))

    @contextmanager
    def _connected(self) -> Iterator[Stub]:
        """Once it is known to be there, a server that falls silent is given its lease."""
        from headrace.core.rpc import Stub, Unauthenticated  # Local mode never imports gRPC.
        from headrace.pserver.queries import descriptor

        queries()
        endpoint = self._endpoint or self._find_server()
        with Stub(descriptor(), "the server", endpoint, self._credentials()) as stub:
            try:
                stub.greet(PATIENCE_SECONDS)
            except Unauthenticated as error:
                raise JobError(f"{error}; give that job's with --job-dir or --token-file") from None
            except PeerLost:
                raise PeerLost(
                    f"no server answers at {endpoint}; the job may have ended, or be restarting"
                ) from None
            yield stub

    def _find_server(self) -> str:
        folder = self._folder
        assert folder is not None
        if not folder.is_supervised:
            if folder.models() and not folder.has_run:
                raise JobError(
                    f"the job in {folder.path} has no server to ask, since it trains alone; "
                    "start it with `headrace launch`, or read its metrics.jsonl"
                )
            folder.control()  # It raises for a folder that is no job's.
        if folder.has_run and (endpoint := folder.endpoint(0, folder.control().generation)):
            return endpoint
        state = "is starting, and has no server yet" if folder.is_supervised else "has ended"
        raise PeerLost(f"the job in {folder.path} {state}")

    def _credentials(self) -> Credentials:
        if self._token_file:
            beside = JobFolder(self._token_file.parent)
            return Credentials(self._token_file, beside.control().tls if beside.has_run else None)
        return self._folder.credentials if self._folder else own_credentials()


def queries() -> dict[str, Query]:
    import headrace.pserver.admin  # noqa: F401  It registers them.
    from headrace.pserver.queries import QUERIES

    return QUERIES


def _listed(rows: Iterable[int]) -> list[int]:
    listed = [operator.index(row) for _, row in zip(range(MOST_ROWS + 1), rows, strict=False)]
    if not 0 < len(listed) <= MOST_ROWS:
        raise ValueError(f"ask for 1 to {MOST_ROWS:,} rows, or for the whole tensor")
    if far := next((row for row in listed if not -(1 << 63) <= row < 1 << 63), None):
        raise ValueError(f"no tensor has a row {far}")
    return listed
