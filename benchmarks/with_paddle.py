"""bow and ctr on PaddlePaddle 2.6's Fleet: asynchronous trainers, and its C++ servers."""

import os
from contextlib import contextmanager
from functools import partial

import fluid_models
import paddle
from member import SERVER_ADDRESSES, TRAINERS
from paddle.distributed import fleet
from paddle.static import data, nn
from workloads import SLOTS


@contextmanager
def training(workload, device, member):
    os.environ.update(
        PADDLE_PSERVERS_IP_PORT_LIST=",".join(SERVER_ADDRESSES),
        PADDLE_TRAINERS_NUM=str(TRAINERS),
        PADDLE_TRAINER_ID=str(member.rank),
        TRAINING_ROLE="PSERVER" if member.serving else "TRAINER",
        POD_IP="127.0.0.1",
        PADDLE_PORT=SERVER_ADDRESSES[member.rank].split(":")[1],
        CPU_NUM="1",
    )
    paddle.enable_static()
    fleet.init()
    loss, strategy = _loss(workload), fleet.DistributedStrategy()
    strategy.a_sync = True
    # Its dense tables offer only Adam and SGD. Its sparse tables run Adagrad.
    fleet.distributed_optimizer(paddle.optimizer.Adam(1e-3), strategy).minimize(loss)
    if member.serving:
        fleet.init_server()
        fleet.run_server()
    place, program = paddle.CPUPlace(), paddle.static.default_main_program()
    executor = paddle.static.Executor(place)
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    yield (
        partial(fluid_models.feed, workload, paddle.base.create_lod_tensor, place),
        lambda feed: executor.run(program, feed, [loss], use_program_cache=True)[0],
    )


def _loss(workload):
    ids = data("ids", [-1, 1], "int64", lod_level=int(workload.length > 0))
    x = nn.embedding(ids, [workload.rows, workload.width], is_sparse=True)
    if workload.length:
        x = nn.sequence_pool(x, "sqrt")
    else:
        slots = x.reshape([-1, SLOTS * workload.width])
        x = paddle.concat([slots, data("dense", [-1, *workload.shape])], 1)
    for _ in range(workload.depth):
        x = nn.fc(x, workload.hidden, activation="relu")
    label = data("label", [-1, 1], "int64")
    return paddle.nn.functional.cross_entropy(nn.fc(x, workload.classes), label)
