"""The journal: each collective call that the script has made, with its result.

Server 0 keeps it, or the one process of local mode. It is saved with the weights, so a script that
starts again can be given the results of the calls that those weights already reflect.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Protocol

from headrace.core.errors import JobError
from headrace.proto import journal_pb2 as pb

MOST_SKIPPED_IN_A_ROW = 10
_SAME_DATA = (
    "every trainer gives step the same data, so the job is no faster than one of them; "
    "give each its share, by trainer.rank and trainer.world_size, or use fit"
)


class Watcher(Protocol):
    """It hears of each entry just after it is made."""

    def stepped(self, shares: Mapping[int, pb.Share], skipped: bool) -> None: ...

    def noted(self, record: pb.Record) -> None: ...


class Journal:
    def __init__(self, message: pb.Journal) -> None:
        self.message = message
        self.watcher: Watcher | None = None
        self.entries = 0  # How many times it has been added to,
        self.changed = False  # and whether by anything that changes the weights.

    @property
    def step(self) -> int:
        return self.message.records[-1].step if self.message.records else self.message.first_step

    @property
    def tally(self) -> pb.Tally:
        return self.message.records[-1].tally if self.message.records else pb.Tally()

    @property
    def diverged(self) -> bool:
        return self.message.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW

    def add_step(self, call: pb.Call, shares: Mapping[int, pb.Share], trainers: int) -> None:
        """Raises once too many steps in a row have been skipped."""
        if call.name == "step":
            record = self._run_of_steps(call, trainers, fresh=bool(why_skipped(shares)))
            record.steps += 1
            for trainer in range(trainers):
                _list(record, shares.get(trainer, _ABSENT))
            if len(shares) > 1 and len({s.checksum or -k - 1 for k, s in shares.items()}) == 1:
                record.tally.notice = _SAME_DATA
        else:
            record = self._record(call)
            _add_batch(record.tally, next(iter(record.tally.gaps), record.tally.steps), shares)
        self._count_step(record, shares)

    def add_turn(
        self,
        call: pb.Call,
        shares: Mapping[int, pb.Share],
        trainers: int,
        batch: int | None,
        staleness: int,
    ) -> None:
        """An async step, which has one share. In `fit` it was of `batch`."""
        if batch is None:
            [(trainer, share)], record = shares.items(), self._run_of_turns(call, trainers)
            record.ranks.append(trainer)
            record.staleness.append(staleness)
            _list(record, share)
        else:
            record = self._record(call)
            _add_batch(record.tally, batch, shares)
        seen = record.tally.staleness
        seen.steps, seen.total = seen.steps + 1, seen.total + staleness
        seen.most = max(seen.most, staleness)
        self._count_step(record, shares)

    def tally_of(self, call: pb.Call) -> pb.Tally:
        return self._record(call).tally

    def _count_step(self, record: pb.Record, shares: Mapping[int, pb.Share]) -> None:
        if blame := why_skipped(shares):
            record.tally.skipped += 1
            record.tally.notice = f"step {record.step} was skipped, since {blame}"
        record.step += 1
        record.changed_weights = self.changed = True
        self.message.skipped_in_a_row = self.message.skipped_in_a_row + 1 if blame else 0
        self.entries += 1
        if self.watcher:
            self.watcher.stepped(shares, bool(blame))
        if self.diverged:
            raise JobError(
                f"{MOST_SKIPPED_IN_A_ROW} steps in a row were skipped, so training stops; check "
                f"the data and the learning rate. The last: {record.tally.notice}"
            )

    def add_note(self, call: pb.Call, note: str, finished: bool) -> None:
        record = self._record(call)
        record.note, record.finished = note, finished
        record.tally.CopyFrom(_emptied(record.tally))
        self.entries += 1
        if self.watcher:
            self.watcher.noted(record)

    def add_assignment(self, call: pb.Call) -> None:
        """It is a call of its own, or part of one whose note must stay."""
        record = self._record(call)
        record.finished = call.name == "assign"
        record.changed_weights = self.changed = True
        self.entries += 1

    def _record(self, call: pb.Call) -> pb.Record:
        """The call's record. A script that was edited may go back over calls that only read."""
        records = self.message.records
        while records and records[-1].call.number >= call.number and not records[-1].ranks:
            last = records[-1]
            if (last.call.number, last.call.name) == (call.number, call.name):
                last.call.CopyFrom(call)
                last.finished = False
                return last
            del records[-1]
        return records.add(call=call, step=self.step, tally=_emptied(self.tally))

    def _run_of_steps(self, call: pb.Call, trainers: int, fresh: bool) -> pb.Record:
        """Only the first step of a run may be a skipped one, so its count holds for all."""
        last = self.message.records[-1] if self.message.records else pb.Record()
        follows = (last.trainers, last.call.number + last.steps) == (trainers, call.number)
        return last if follows and not (fresh or last.ranks) else self._new_run(call, trainers)

    def _run_of_turns(self, call: pb.Call, trainers: int) -> pb.Record:
        last = self.message.records[-1] if self.message.records else pb.Record()
        follows = (last.trainers, last.call.number) == (trainers, call.number)
        return last if follows and last.ranks else self._new_run(call, trainers)

    def _new_run(self, call: pb.Call, trainers: int) -> pb.Record:
        record = self._record(call)
        record.trainers, record.finished = trainers, True
        return record


def unapplied(tally: pb.Tally, batches: int) -> Iterator[int]:
    """Which of the first `batches` after the call's last note are still to come, in order."""
    return chain(list(tally.gaps), range(tally.steps + len(tally.gaps), batches))


def _add_batch(tally: pb.Tally, batch: int, shares: Mapping[int, pb.Share]) -> None:
    if batch in tally.gaps:
        tally.gaps.remove(batch)
    else:
        tally.gaps.extend(range(tally.steps + len(tally.gaps), batch))
    tally.steps += 1
    if not why_skipped(shares):
        samples, weights = sum(s.samples for s in shares.values()), merge_weights(shares)
        tally.samples += samples
        tally.loss += samples * sum(weight * shares[k].merged_loss for k, weight in weights.items())


def _list(record: pb.Record, share: pb.Share) -> None:
    record.losses.append(share.loss)
    record.samples.append(share.samples)
    record.checksums.append(share.checksum)


def merge_weights(shares: Mapping[int, pb.Share]) -> dict[int, float]:
    """The factor on each trainer's gradient, and loss, in those of the whole batch."""
    total = sum(share.weight for share in shares.values())
    divisor = 1 if not total or any(share.additive for share in shares.values()) else total
    return {trainer: share.weight / divisor for trainer, share in shares.items()}


def why_skipped(shares: Mapping[int, pb.Share]) -> str:
    """Empty for a step that is applied. Every shard sees the same shares, and so decides alike."""
    return "; ".join(
        f"trainer {trainer}'s gradient of {', '.join(map(repr, share.not_finite[:5]))}"
        f"{' and others' * (len(share.not_finite) > 5)} was not finite"
        for trainer, share in shares.items()
        if share.not_finite
    )


def described(call: pb.Call) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in sorted(call.arguments.items()))
    return f"{call.name}({arguments})" if arguments else call.name


def _emptied(tally: pb.Tally) -> pb.Tally:
    return pb.Tally(skipped=tally.skipped, notice=tally.notice, staleness=tally.staleness)


_ABSENT = pb.Share(loss=float("nan"))  # That of a trainer which has left.
