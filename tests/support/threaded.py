"""A whole job in this process: each trainer and server is a thread, and they talk over gRPC.

So the `interpreted` fixture reaches all of them, and a test can look into the servers' scopes.
"""

import socket
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import numpy as np

import headrace as hr
from headrace.core.job import own_credentials
from headrace.core.tables.rows_by_id import RowsById
from headrace.core.tables.stored import Keyed

from support.jobs import PATIENCE_SECONDS


def free_endpoints(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in sockets]


def started(work, *args):
    """Its thread is a daemon, so that a hang fails one test and not the whole run."""
    future = Future()

    def run():
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def train_alone(feeds):
    """All state of the default program, after a step on each feed."""
    executor, scope = hr.Executor(), hr.Scope()
    executor.run(hr.default_startup_program(), scope=scope)
    for feed in feeds:
        executor.run(feed=feed, scope=scope)
    return {name: _content(tensor) for name, tensor in scope.tensors.items()}


def _content(tensor):
    """That of a hash table is a dict of its rows."""
    if not isinstance(tensor, Keyed):
        return np.asarray(tensor)
    return {
        int(key): row
        for batch in RowsById(tensor).batches()
        for key, row in zip(*batch, strict=True)
    }


def train_in_threads(feeds_by_trainer, servers, sliced=False):
    """The same from the servers, with their rows joined. What they all hold must be equal."""
    endpoints, trainers = free_endpoints(servers), len(feeds_by_trainer)
    config = hr.DistributeTranspilerConfig(sliced, min_block_size=1)
    transpilers = [hr.DistributeTranspiler(config) for _ in range(trainers)]
    for rank, transpiler in enumerate(transpilers):
        transpiler.transpile(rank, pservers=",".join(endpoints), trainers=trainers)
    own_credentials()  # The first use makes them.
    mains = [transpiler.get_pserver_program(endpoint) for endpoint in endpoints]
    serving = [started(_run, main, [None]) for main in mains]
    programs = [transpiler.get_trainer_program() for transpiler in transpilers]
    for future in [started(_run, *pair) for pair in zip(programs, feeds_by_trainer, strict=True)]:
        future.result(PATIENCE_SECONDS)
    return _joined([future.result(PATIENCE_SECONDS) for future in serving], transpiler.plan)


def _run(program, feeds):
    executor, scope = hr.Executor(), hr.Scope()
    executor.run(program.startup, scope=scope)
    for feed in feeds:
        executor.run(program, feed, scope=scope)
    executor.close()
    return scope


def _joined(scopes, plan):
    block, state = hr.default_main_program().global_block(), {}
    for server, scope in enumerate(scopes):
        for name, tensor in scope.tensors.items():
            variable, part = block.var(name), _content(tensor)
            owner = block.var(variable.rows_of or name)
            if variable.is_hashed:
                state[name] = state.get(name, {}) | part
            elif isinstance(owner, hr.Parameter):
                whole = state.setdefault(name, np.zeros(variable.shape, variable.dtype))
                whole[plan.held_by(server)[owner.name]] = part
            else:
                np.testing.assert_array_equal(state.setdefault(name, part), part, name)
    return state
