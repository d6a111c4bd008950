"""A session in async mode, where each push is a step of its own."""

import queue
import threading
from collections.abc import Iterable, Iterator

from headrace.core.checkpoint.journal import Journal, unapplied
from headrace.core.errors import PeerLost
from headrace.core.job import Control
from headrace.proto.frames import Message, ProtocolError
from headrace.proto.journal_pb2 import Share
from headrace.proto.service_pb2 import EndOfPush, Frame, Reply
from headrace.pserver.rounds import Failure, went_away
from headrace.pserver.session import Session, call_of
from headrace.pserver.shard import Shard
from headrace.pserver.turns import AsyncRounds, Dealer

_SECONDS_TO_NOTICE = 3  # For a dead trainer's stream to close.


class AsyncSession(Session):
    rounds: AsyncRounds[Message]

    def __init__(
        self, shard: Shard, journal: Journal | None, control: Control, digest: str, digest_from: str
    ) -> None:
        super().__init__(shard, journal, control, digest, digest_from)
        self.rounds = AsyncRounds(control.trainers, control.generation, journal is not None)
        self._dealer = Dealer(control.pservers, control.most_staleness or 0) if journal else None
        # Tickets for other servers, until None ends them: from server 0 those that it has ordered,
        # and to it those that are held. Each trainer has one at most under way.
        listeners = range(1, control.pservers) if journal else [0]
        self.outboxes = {server: queue.SimpleQueue[int | None]() for server in listeners}
        self._following = journal is None
        self._patience = control.lease_seconds + _SECONDS_TO_NOTICE
        self._missing: dict[int, threading.Timer] = {}  # Until the launcher answers for each.

    def join(self, header: Frame) -> None:
        with self._changed:
            super().join(header)
            self._account_for(header.trainer)

    def hears(self, header: Frame) -> bool:
        """A shard may lag behind server 0, but never behind what the trainer has seen there."""
        if heard := super().hears(header):
            with self._changed:
                self._wait(lambda: self.shard.step >= header.step or self._is_gone(header.trainer))
        return heard

    def steadily(self, frames: Iterator[bytes]) -> Iterable[bytes]:
        with self._changed:
            return list(frames)

    def welcome(self, trainer: int) -> tuple[Reply, bytes]:
        """A pause may hold up the last push of the trainer that this one replaces. The journal
        must have that first, or the script would take the step again."""
        dealer, journal = self._dealer, self.journal
        if dealer and journal:
            with self._changed:
                self._wait(lambda: not dealer.has_turn(trainer) or self._is_gone(trainer))
                self._check_present(trainer)
                if journal.entries:
                    return Reply(under_way=True), journal.message.SerializeToString()
        return super().welcome(trainer)

    def turn(self, header: Frame) -> Reply:
        dealer, journal, trainer = self._dealer, self.journal, header.trainer
        if not (dealer and journal):
            return super().turn(header)
        with self._changed:
            self.give_back(trainer)
            while True:
                self._check_present(trainer)
                batch = None
                if batches := header.turn.batches:
                    tally = journal.tally_of(header.turn.call)
                    if tally.steps >= batches and not self._stepping:
                        return Reply(as_of=self.shard.step)
                    batch = dealer.free_batch(unapplied(tally, batches))
                has_work = batch is not None or not batches
                if has_work and dealer.has_room and not dealer.has_turn(trainer):
                    ticket = dealer.begin(trainer, batch)
                    return Reply(ticket=ticket, batch=batch or 0, as_of=self.shard.step)
                self._changed.wait()

    def give_back(self, trainer: int) -> None:
        with self._changed:
            if self._dealer:
                self._dealer.take_back(trainer)
                self._changed.notify_all()

    def leave(self, trainer: int, exiting: bool = False) -> None:
        with self._changed:
            self.give_back(trainer)
            self._account_for(trainer)
            super().leave(trainer, exiting)

    def disconnect(self, trainer: int) -> None:
        """Only its stream may have broken. The launcher then sees no death, and the trainer may
        wait on server 0 for a push that this server will never hold."""
        with self._changed:
            self.give_back(trainer)
            super().disconnect(trainer)
            if self.rounds.is_replaceable(trainer):
                timer = threading.Timer(self._patience, self.fail, [went_away(trainer)])
                self._missing[trainer], timer.daemon = timer, True
                timer.start()
            self._finish(None)

    def is_replaceable(self, trainer: int) -> bool:
        with self._changed:
            gone = self._changed.wait_for(lambda: self._is_gone(trainer), _SECONDS_TO_NOTICE)
            self._account_for(trainer)
            return gone and self.rounds.is_replaceable(trainer)

    def waiting_for(self) -> list[int]:
        """Steps that are under way come first: an idle trainer holds up only a round."""
        turns = list(self._dealer.turns.values()) if self._dealer else []
        unsent = sorted(turn.trainer for turn in turns if 0 not in turn.holders)
        return unsent if turns else super().waiting_for()

    def fail(self, failure: Failure) -> None:
        with self._changed:
            super().fail(failure)
            self._close_outboxes()

    def held(self, tickets: Iterable[int], server: int) -> None:
        """On server 0: another server has these pushes whole."""
        with self._changed:
            for ticket in tickets:
                self._order_if_whole(ticket, server)
            self._finish(None)

    def follow(self, tickets: Iterable[int]) -> None:
        """On another server: these pushes come next."""
        with self._changed:
            for ticket in tickets:
                self.rounds.order(ticket)
            self._finish(None)

    def stop_following(self, failure: Failure | None) -> None:
        with self._changed:
            self._following = False
            if failure:
                self.fail(failure)
            self._changed.notify_all()

    def _enter(self, message: Message, kind: str) -> None:
        header, trainer = message.header, message.header.trainer
        self._check_present(trainer)
        if kind != "end_of_push":
            self.give_back(trainer)
            self._finish(self.rounds.arrive(trainer, call_of(header, None), message))
            return
        ticket = header.end_of_push.ticket
        if self._dealer and getattr(self._dealer.turns.get(ticket), "trainer", None) != trainer:
            raise ProtocolError("a push has no turn")
        self.rounds.stage(trainer, ticket, message)
        if self._dealer:
            self._order_if_whole(ticket, 0)
        else:
            self.outboxes[0].put(ticket)
        self._finish(None)

    def _order_if_whole(self, ticket: int, server: int) -> None:
        if self._dealer and not self.rounds.failure and self._dealer.held(ticket, server):
            self.rounds.order(ticket)
            for outbox in self.outboxes.values():
                outbox.put(ticket)

    def _finish(self, arrived: dict[int, Message] | None) -> None:
        super()._finish(arrived)
        while not self._stepping and (push := self.rounds.next_push()):
            super()._finish(push)
        if self.has_ended:
            self._close_outboxes()

    def _perform(self, arrived: dict[int, Message]) -> None:
        try:
            super()._perform(arrived)
        except BaseException:
            self.rounds.jammed = not (self.journal and self.journal.diverged)
            raise

    def _catch_up(self, version: int) -> None:
        """Whatever has failed, what server 0 has ordered will still arrive."""

        def is_as_far_as_it_gets() -> bool:
            rounds = self.rounds
            stuck = rounds.jammed or (rounds.failure is not None and not self._following)
            return not self._stepping and (stuck or rounds.version >= version)

        self._changed.wait_for(is_as_far_as_it_gets)

    def _check_step(self, header: Frame) -> None:
        """Trainers need not agree on it."""

    def _record_step(self, journal: Journal, marker: EndOfPush, shares: dict[int, Share]) -> None:
        assert self._dealer is not None
        turn = self._dealer.applied(marker.ticket)
        journal.add_turn(marker.call, shares, self.rounds.trainers, turn.batch, turn.staleness)

    def _account_for(self, trainer: int) -> None:
        if timer := self._missing.pop(trainer, None):
            timer.cancel()

    def _is_gone(self, trainer: int) -> bool:
        return trainer not in self.connected

    def _check_present(self, trainer: int) -> None:
        """Its stream may have closed since this message was read."""
        self.raise_failure()
        if self._is_gone(trainer):
            raise PeerLost("the stream is closed")

    def _close_outboxes(self) -> None:
        if self._dealer:
            for outbox in self.outboxes.values():
                outbox.put(None)
