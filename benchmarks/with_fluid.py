"""The workloads on PaddlePaddle Fluid 1.8.5: alone, or transpiled for its gRPC servers."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import fluid_models
from member import SERVER_ADDRESSES, TRAINERS
from paddle import fluid
from paddle.fluid.incubate.fleet.base.role_maker import Role, UserDefinedRoleMaker
from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler import fleet

# Its fastest LSTM is the fused one, and its DynamicRNN is a while op.
_MODELS = {"lstm": "fused_lstm", "while": "lstm"}


@contextmanager
def training(workload, device, member):
    place = fluid.CPUPlace()
    cached = workload.model != "while"  # Its cache of programs breaks its while op.
    workload = replace(workload, model=_MODELS.get(workload.model, workload.model))
    loss, optimizer = fluid_models.model(fluid, workload)
    if member.mode == "local":
        optimizer.minimize(loss)
        startup, program = fluid.default_startup_program(), fluid.default_main_program()
    else:
        startup, program = _transpiled(loss, optimizer, member)
    executor = fluid.Executor(place)
    executor.run(startup)
    yield (
        partial(fluid_models.feed, workload, fluid.create_lod_tensor, place),
        lambda feed: executor.run(program, feed, [loss], use_program_cache=cached)[0][0],
    )


def _transpiled(loss, optimizer, member):
    role = Role.SERVER if member.serving else Role.WORKER
    fleet.init(UserDefinedRoleMaker(member.rank, role, TRAINERS, SERVER_ADDRESSES))
    config = fluid.DistributeTranspilerConfig()
    config.sync_mode = member.mode == "sync"
    config.runtime_split_send_recv = member.mode == "async"
    fleet.distributed_optimizer(optimizer, config).minimize(loss)
    if member.serving:
        fleet.init_server()
        fleet.run_server()
    fleet.init_worker()
    return fleet.startup_program, fleet.main_program
