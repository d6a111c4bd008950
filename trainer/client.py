"""The trainer's side of the protocol: whole parameters in and out, shards on the wire."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import JobError, PeerLost
from headrace.core.ir.program import Program
from headrace.core.primitives.indices import Index
from headrace.core.primitives.pooling import Pooling
from headrace.core.primitives.remote import Wanted
from headrace.core.tables.stored import RowChoice, View
from headrace.core.transpiler.plan import Plan
from headrace.proto import service_pb2 as pb
from headrace.proto.frames import BOUNDS, DATA, PICKS, ROWS, Destination, Key, Message
from headrace.proto.journal_pb2 import Call, Journal, Share, Tally
from headrace.trainer.clock import Clock
from headrace.trainer.connection import Connection
from headrace.trainer.routing import PooledRequest, Request, by_server, pays, rows_at, split


class Client:
    """What all trainers do together carries its call, and servers check that they agree."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        connections: Sequence[Connection],
        step: int = 0,
        on_loss: Callable[[PeerLost], None] = lambda error: None,
    ) -> None:
        self.plan, self.rank, self.step = plan, rank, step
        self.call = Call()  # The one in progress.
        self._connections, self._on_loss = connections, on_loss
        self._model, self._share = 0, Share()
        self._ticket = 0  # That of its last turn, in async mode.
        self.tally = Tally()  # As of the last exchange.
        self._clock = Clock()
        self._left = False
        self._view = pb.Pull.ROWS
        self._broken: str | None = None
        self._whole: dict[str, HostArray] = {}  # Where each dense parameter is pulled to,
        self._current: set[str] = set()  # and which of those have not changed since.
        self.disconnect = weakref.finalize(self, _close_all, connections)

    def join(self, request: pb.Join, programs: Iterable[Program] = ()) -> Journal | None:
        """`programs` has one for each server, unless the servers were started with theirs.

        An async job may be under way already. Then it returns what has been done so far.
        """
        self._model = request.model
        for connection, main in zip(self._connections, programs, strict=False):
            for name, program in (("main", main), ("startup", main.startup)):
                serialised = np.frombuffer(program.serialize_to_string(), np.uint8)
                connection.add(self.step, (name, DATA), serialised)
        for request.server, connection in enumerate(self._connections):
            connection.send(self.step, pb.Frame(join=request))
        first = self._await_all()[0]
        if not first.header.reply.under_way:
            return None
        return Journal.FromString(first.tensors["", DATA].tobytes())

    def turn(self, batches: int = 0) -> int | None:
        """Wait until an async step may begin. Returns which of `batches` it is to take, or None
        once all of them have been applied."""
        with self._talking("turn"):
            request = pb.Frame(turn=pb.Turn(call=self.call, batches=batches))
            self._connections[0].send(self.step, request)
            reply = self._reply(0).header.reply
        self.step, self._ticket = reply.as_of, reply.ticket
        self.forget()
        return reply.batch if self._ticket else None

    def forget(self) -> None:
        """Other trainers may have changed the parameters."""
        self._current.clear()

    @contextmanager
    def stepping(self, share: Share) -> Iterator[None]:
        """The block runs a step and completes `share`. The marker follows if all has gone well."""
        if self._left:
            raise JobError("this trainer has finished, so it cannot take another step")
        self._share, self._view = share, pb.Pull.TRAINING
        try:
            with self._clock.during("compute", "step", step=self.step):
                yield
        except BaseException:
            self.give_back()
            raise
        finally:
            self._view = pb.Pull.ROWS
        share.times.CopyFrom(self._clock.times())
        marker = pb.EndOfPush(call=self.call, share=share, ticket=self._ticket)
        self._send_all(pb.Frame(end_of_push=marker))
        self.step, self._ticket = self.step + 1, 0

    def give_back(self) -> None:
        """Give up the turn that is open, if one is."""
        if self._ticket and not self._broken:
            self._ticket = 0
            self._connections[0].send(self.step, pb.Frame(give_back=pb.GiveBack()))

    def by_server(self, name: str, rows: Index, places: Index) -> tuple[Index, Index]:
        return by_server(self.plan.placements[name], rows, places)

    def pull(self, wanted: Sequence[Wanted]) -> list[HostArray]:
        """Whole parameters are valid until they next change; rows are the caller's to keep."""
        requests = list(map(self._request, wanted))
        due = [r for r in requests if r.rows is not None or r.placement.name not in self._current]
        if due:
            self._fetch(due)
        self._current.update(
            r.placement.name for r in due if r.result is self._whole.get(r.placement.name)
        )
        return [request.value() for request in requests]

    def push(self, name: str, rows: Index | None, gradient: HostArray) -> None:
        placement = self.plan.placements[name]
        self._current.discard(name)
        with self._clock.during("network", "push", parameter=name, bytes=gradient.nbytes):
            for server, (local, part) in split(placement, rows).items():
                connection = self._connections[server]
                if local is not None:
                    connection.add(self.step, (name, ROWS), local)
                connection.add(self.step, (name, DATA), rows_at(placement, gradient, part))

    def push_sums(
        self, name: str, rows: Index, gradient: HostArray, terms: HostArray, pooling: Pooling
    ) -> None:
        placement = self.plan.placements[name]
        count, parts = len(terms) // placement.width, split(placement, rows)
        if not pays(placement, parts, len(rows), count, len(pooling.picks) + len(rows)):
            self.push(name, rows, gradient)
            return
        terms = terms.copy()  # It must last until the message ends.
        with self._clock.during("network", "push", parameter=name, bytes=terms.nbytes):
            for server, (local, places) in parts.items():
                assert local is not None
                bounds, picks = pooling.only_sums(cast(slice, places))
                tensors = {ROWS: local, DATA: terms, BOUNDS: bounds, PICKS: picks.copy()}
                for part, tensor in tensors.items():
                    self._connections[server].add(self.step, (name, part), tensor)

    def end_push(
        self, weight: float, additive: bool, loss: float, not_finite: Sequence[str]
    ) -> None:
        self._share.weight, self._share.additive, self._share.merged_loss = weight, additive, loss
        self._share.not_finite[:] = not_finite

    def all_sum(self, values: HostArray) -> HostArray:
        """Bytes are not added up, but joined in the order of the trainers."""
        with self._talking("sum"):
            request = pb.Frame(sum=pb.Sum(call=self.call))
            self._connections[0].send(self.step, request, [(("", DATA), values)])
            return self._reply(0).tensors["", DATA]

    def note(self, json: str, finished: bool) -> None:
        with self._talking("note"):
            request = pb.Frame(note=pb.Note(call=self.call, json=json, finished=finished))
            self._connections[0].send(self.step, request)
            self.step = self._reply(0).header.reply.as_of

    def assign(self, name: str, values: HostArray, rows: RowChoice = None) -> None:
        """Trainer 0's values win."""
        if self.rank == 0:
            self.push(name, _index(rows), values)
        self._current.discard(name)
        self._send_all(pb.Frame(assign=pb.Assign(call=self.call, parameter=name)))
        self.catch_up()  # So that a disagreement is reported here, and nothing piles up.

    def catch_up(self) -> None:
        """Wait until all that this trainer has sent has taken effect."""
        self._fetch([])

    def leave(self, exiting: bool = False) -> None:
        """The other trainers go on without this one. It can still read, once they have left too."""
        if not self._left and not self._broken:
            self._left = True
            self._current.clear()
            self._send_all(pb.Frame(leave=pb.Leave(exiting=exiting)))
            self._await_all()

    def abandon(self, reason: str, patience: float = 0) -> None:
        """End the training for every trainer. The last step gets `patience` seconds to reach all
        servers, since shards that stop at different steps cannot be saved."""
        if not self._broken:
            self._broken, deadline = reason, time.monotonic() + patience
            for connection in () if self._left else self._connections:
                seconds = max(deadline - time.monotonic(), 0)
                connection.abandon(self._model, reason, self.step, seconds)
            self.disconnect()

    def read(self, name: str, rows: RowChoice = None, view: View = View.ROWS) -> HostArray:
        if view is not View.ROWS:
            answers = self._survey(name, np.asarray(rows), view)
            return np.concatenate(answers) if view is View.KEYS else np.sum(answers, axis=0)
        value = self.pull([(name, _index(rows))])[0]
        return value.copy() if value is self._whole.get(name) else value

    def _survey(self, name: str, buckets: Index, view: View) -> list[Index]:
        """What each server of a hash table says about its own buckets."""
        body = pb.Frame(pull=pb.Pull(parameters=[name], view=pb.Pull.View.Value(view.name)))
        with self._talking("pull"):
            servers = self.plan.placements[name].rows
            for server in servers:
                self._connections[server].send(self.step, body, [((name, 0), buckets)])
            return [self._reply(server).tensors[name, 0] for server in servers]

    def _request(self, wanted: Wanted) -> Request:
        placement = self.plan.placements[wanted[0]]
        if len(wanted) == 3:
            return PooledRequest(placement, *wanted[1:])
        return Request(placement, wanted[1], self._target(*wanted))

    def _target(self, name: str, rows: Index | None) -> HostArray:
        placement = self.plan.placements[name]
        if name in self._whole and rows is None:
            return self._whole[name]
        target = np.empty(
            (placement.shape[0] if rows is None else len(rows)) * placement.width, placement.dtype
        )
        if rows is None and not placement.is_table:
            self._whole[name] = target
        return target

    def _fetch(self, requests: Sequence[Request]) -> None:
        """Ask every server first, so that they all work while this trainer waits once."""
        with self._talking("pull"):
            shares = [
                [r for r in requests if server in r.parts] for server in range(self.plan.servers)
            ]
            for server, (connection, share) in enumerate(
                zip(self._connections, shares, strict=True)
            ):
                names = [r.placement.name for r in share]
                body = pb.Frame(pull=pb.Pull(parameters=names, view=self._view))
                connection.send(self.step, body, _asking(share, server))
            for server, share in enumerate(shares):
                self._receive(server, share)

    def _receive(self, server: int, requests: Sequence[Request]) -> None:
        def destination(key: Key, dtype: np.dtype[Any], size: int) -> HostArray | None:
            return requests[key[1]].window(server)

        reply = self._reply(server, destination)
        for k, request in enumerate(requests):
            request.fill(server, reply.tensors[request.placement.name, k])

    def _send_all(self, body: pb.Frame) -> None:
        with self._talking("send"):
            for connection in self._connections:
                connection.send(self.step, body)

    def _await_all(self) -> list[Message]:
        with self._talking("receive"):
            return [self._reply(server) for server in range(self.plan.servers)]

    def _reply(self, server: int, destination: Destination = lambda *_: None) -> Message:
        reply = self._connections[server].receive(destination)
        self._clock.held(reply.header.reply.waited)
        if server == 0:
            self.tally = reply.header.reply.tally
        return reply

    @contextmanager
    def _talking(self, what: str) -> Iterator[None]:
        """After an interrupted exchange the streams are out of step, and must not be used again."""
        if self._broken:
            raise JobError(self._broken)
        if what != "pull":
            self._clock.arrive()
        try:
            with self._clock.during("network", what):
                yield
        except BaseException as error:
            if isinstance(error, PeerLost):
                self._on_loss(error)
            self.abandon(str(error) or "an exchange with the servers was interrupted")
            raise


def _asking(requests: Sequence[Request], server: int) -> Iterator[tuple[Key, HostArray]]:
    for k, request in enumerate(requests):
        name, (rows, _) = request.placement.name, request.parts[server]
        if rows is not None:
            yield (name, k), rows
        if recipe := request.recipe(server):
            yield from (((name, k + BOUNDS), recipe.bounds), ((name, k + PICKS), recipe.picks))


def _index(rows: RowChoice) -> Index | None:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def _close_all(connections: Iterable[Connection]) -> None:
    for connection in connections:
        connection.close()
