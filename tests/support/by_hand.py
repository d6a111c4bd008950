"""Training in Fluid's manner: each process transpiles for itself and runs its own program."""

import sys

import headrace as hr
from headrace import layers

from support import training_cases as cases
from support.jobs import report


def build():
    """Gradients stop at a value that follows a reduction, which the trainers must first add up."""
    data = cases.inputs()
    loss = cases.mean(*data)
    scale = layers.sqrt(loss)
    test_program = hr.default_main_program().clone(for_test=True)
    cases.OPTIMIZERS["sgd"].minimize(loss / scale, no_grad_set=[scale])
    return hr.DataFeeder(data).feed, loss, test_program


def train(rank=0, endpoints=None):
    """The parameters after four steps, and the loss of a test program."""
    feed, loss, test_program = build()
    program, executor = hr.default_main_program(), hr.Executor(hr.CPUPlace())
    share = slice(None)
    if endpoints:
        program = transpiled(rank, endpoints).get_trainer_program()
        share = slice(3, None) if rank else slice(3)
    executor.run(program.startup)
    for step in range(4):
        executor.run(program, feed(cases.samples(8, step)[share]), [loss])
    [held_out] = executor.run(test_program, feed(cases.samples(8, 9)), [loss])
    parameters = dict(hr.Parameters())
    executor.close()
    return parameters, held_out


def transpiled(rank, endpoints):
    transpiler = hr.DistributeTranspiler()
    transpiler.transpile(rank, pservers=endpoints, trainers=2)
    return transpiler


def main():
    role, rank, endpoints = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    if role == "trainer":
        report(train(rank, endpoints))
        return
    build()
    transpiler, own = transpiled(0, endpoints), endpoints.split(",")[rank]
    program, executor = transpiler.get_pserver_program(own), hr.Executor(hr.CPUPlace())
    executor.run(transpiler.get_startup_program(own, program))
    executor.run(program)
