"""Node 0's decisions: when a generation of the job starts, and what is done when one ends."""

import secrets
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from headrace.core.checkpoint.manifest import read_manifest
from headrace.core.checkpoint.store import Store
from headrace.core.errors import CheckpointError, JobError, PeerLost
from headrace.core.job import MOST_TRAINERS, Control
from headrace.core.notices import say
from headrace.core.orders import read_orders, reminders, write_orders
from headrace.deploy.generation import Ending, Generation
from headrace.deploy.roll import Roll
from headrace.deploy.settings import Settings
from headrace.proto import launch_pb2 as pb

_REMINDER_SECONDS = 10


class Supervisor:
    def __init__(self, settings: Settings, roll: Roll) -> None:
        self._settings, self._folder, self._roll = settings, settings.folder, roll
        self._launch = secrets.token_hex(8)

    def run(self) -> None:
        try:
            self._roll.end(*self._supervise())
        except (JobError, OSError) as error:
            self._roll.end(1, str(error))
        except BaseException:  # The hosts must never be left waiting for orders.
            self._roll.end(1, traceback.format_exc())

    def _supervise(self) -> tuple[int, str]:
        control, restarts, began_at = None, 0, {}
        while True:
            hosts = self._gather()
            if stop := next((host.signal for host in hosts if host.signal), 0):
                return 128 + stop, f"stopped on {signal.Signals(stop).name}"
            if farewell := self._complete_stop():  # Its launcher was lost before it could.
                return 0, farewell
            for folder in self._folder.models():
                Store(folder).settle()
            began_at = began_at if control else self._saved_steps()
            control = self._next_control(hosts, control)
            runs = self._runs(hosts, control)
            with Generation(self._settings, self._roll, control, runs, restarts) as job:
                ending = self._finish(job, job.watch())
            restarts = job.restarts
            if farewell := self._complete_stop():
                return 0, farewell
            if not ending.code:
                return 0, self._farewell(began_at)
            if not ending.recoverable:
                return ending.code, ending.reason
            if restarts == self._settings.max_restarts:
                used = f"the job has used its {restarts} restarts (--max-restarts)"
                return ending.code, f"{ending.reason}, and {used}"
            restarts += 1
            lost = max(job.step - self._restart_step(control), 0)
            say(
                f"{ending.reason}; restart {restarts} of {self._settings.max_restarts}, which "
                f"repeats {f'about {lost}' if lost else 'few or no'} steps"
            )

    def _finish(self, job: Generation, ending: Ending) -> Ending:
        """Save what can be saved. A job has succeeded only once its last checkpoint is whole."""
        if ending.output:
            say(ending.output)
        if ending.servers_are_sound:
            try:
                step = job.save()
            except CheckpointError as error:
                return Ending(str(error), ending.code or 1)
            except PeerLost as error:
                return ending if ending.code else job.check_servers(error) or ending
            if step is not None and ending.code and not ending.recoverable:
                say(f"step {step} is saved; launch with --job-dir {self._folder.path} to go on")
        return ending

    def _complete_stop(self) -> str:
        """An operator's `stop` ends the job once, so that the next launch goes on."""
        orders = read_orders(self._folder)
        if not orders.stop:
            return ""
        orders.stop = False
        write_orders(self._folder, orders)
        if not (saved := list(self._saved_steps().values())):
            return "stopped on request, with nothing saved"
        again = f"launch with --job-dir {self._folder.path} to go on"
        return f"stopped on request: step {saved[-1]} is saved; {again}"

    def _gather(self) -> list[pb.HostReport]:
        """Wait until every host is there and runs nothing, or one has been told to stop."""
        self._roll.order({})
        began = reminded = time.monotonic()
        while True:
            hosts, now = self._roll.present(), time.monotonic()
            absent = [
                k for k in range(self._settings.nodes) if k not in hosts or hosts[k].processes
            ]
            if not absent or any(host.signal for host in hosts.values()):
                return list(hosts.values())
            names = ", ".join(map(self._roll.name_of, absent))
            if now - began > self._settings.join_seconds:
                raise JobError(f"{names} did not come within {now - began:.0f} seconds")
            if now - reminded > _REMINDER_SECONDS:
                say(f"waiting for {names}")
                reminded = now
            self._roll.wait(0.1)

    def _next_control(self, hosts: list[pb.HostReport], failed: Control | None) -> Control:
        settings, folder = self._settings, self._folder
        trainers, pservers = sum(h.trainers for h in hosts), sum(h.pservers for h in hosts)
        if not (0 < trainers <= MOST_TRAINERS and 0 < pservers <= MOST_TRAINERS):
            raise JobError(
                f"a job needs from 1 to {MOST_TRAINERS} trainers and as many servers, "
                f"but this one has {trainers} and {pservers}"
            )
        control = Control(
            trainers,
            pservers,
            settings.most_staleness(trainers),
            threads=min(host.threads for host in hosts if host.trainers),
            lease_seconds=settings.lease_seconds,
            checkpoint_seconds=settings.checkpoint_seconds,
            keep_checkpoints=settings.keep_checkpoints,
            profile=settings.profile,
            tls=bool(settings.credentials.tls),
            token_file=str(settings.credentials.token_file)
            if settings.credentials_dir
            else "token",
            launch=self._launch,
        )
        if folder.has_run:
            last = folder.control()
            control = replace(
                control,
                threads=last.threads if last.trainers == trainers else control.threads,
                generation=last.generation + 1,
                restarts=last.restarts + bool(failed),
                recovering=bool(failed),
            )
        folder.forget_servers()
        folder.write_control(control)
        if not failed:
            say(
                f"starting {trainers} trainer{'s' * (trainers != 1)} and "
                f"{pservers} server{'s' * (pservers != 1)} in {folder.path}"
            )
        for reminder in reminders(read_orders(folder)):
            say(reminder)
        return control

    def _runs(self, hosts: list[pb.HostReport], control: Control) -> dict[int, pb.Orders.Run]:
        trainers = accumulate((host.trainers for host in hosts), initial=0)
        pservers = accumulate((host.pservers for host in hosts), initial=0)
        return {
            host.node: pb.Orders.Run(
                launch=self._launch, generation=control.generation, first_trainer=t, first_pserver=s
            )
            for host, t, s in zip(hosts, trainers, pservers, strict=False)
        }

    def _saved_steps(self) -> dict[str, int]:
        steps = {}
        for folder in self._folder.models():
            with suppress(IndexError, CheckpointError):
                steps[folder.name] = read_manifest(Store(folder).whole()[-1]).step
        return steps

    def _restart_step(self, control: Control) -> int:
        """Where the script's latest model goes back to."""
        for store in map(Store, self._folder.models()[-1:]):
            with suppress(CheckpointError):
                return read_manifest(
                    [store.starting_point(control.generation), *store.whole()][-1]
                ).step
        return 0

    def _farewell(self, began_at: dict[str, int]) -> str:
        if began_at and began_at == self._saved_steps() and self._settings.keep_checkpoints:
            step = list(began_at.values())[-1]
            return f"nothing was trained: the job had already reached step {step}"
        return ""
