"""`DistributeTranspiler`, the public face of the plan and the programs derived from it."""

import math
from dataclasses import dataclass

from headrace.core.errors import ProgramError
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.program import Program
from headrace.core.transpiler.plan import MIN_BLOCK_SIZE, Plan, place
from headrace.core.transpiler.server_side import server_program
from headrace.core.transpiler.trainer_side import join_backward_ops, trainer_program


@dataclass
class DistributeTranspilerConfig:
    """Whether and how finely large parameters are cut between servers."""

    slice_var_up: bool = True
    min_block_size: int = MIN_BLOCK_SIZE


class DistributeTranspiler:
    """Splits a program for processes that you start yourself. `Trainer` does this for you."""

    plan: Plan

    def __init__(self, config: DistributeTranspilerConfig | None = None) -> None:
        self._config = config or DistributeTranspilerConfig()
        self._trainer: Program | None = None
        self._servers: dict[str, Program] = {}

    def transpile(
        self,
        trainer_id: int,
        program: Program | None = None,
        pservers: str = "127.0.0.1:6174",
        trainers: int = 1,
        sync_mode: bool = True,
        startup_program: Program | None = None,
        current_endpoint: str = "",
    ) -> None:
        """Call it after `minimize`. `program` is left as it is."""
        from headrace.core.ir.serde import digest  # Protobuf is slow to import.

        endpoints = [endpoint.strip() for endpoint in pservers.split(",")]
        if not all(endpoints) or len(set(endpoints)) < len(endpoints):
            raise ProgramError(
                f"pservers must be distinct host:port pairs joined by commas, not {pservers!r}"
            )
        if not 0 <= trainer_id < trainers:
            raise ProgramError(f"trainer_id {trainer_id} is not one of {trainers} trainers")
        if not sync_mode:
            raise ProgramError(
                "the transpiler makes only sync programs; for async mode, train with a Trainer "
                "under `headrace launch --mode async`"
            )
        source = (program or default_main_program()).clone()
        source.startup = startup_program or source.startup
        join_backward_ops(source)

        smallest = self._config.min_block_size if self._config.slice_var_up else math.inf
        self.plan = place(source, len(endpoints), smallest)
        self._trainer = trainer_program(source, self.plan, trainers)
        self._servers = {
            e: server_program(source, self.plan, k, trainers) for k, e in enumerate(endpoints)
        }
        # Each side transpiles for itself, and the digest shows that they began with one model.
        model = digest(source, source.startup)
        for endpoint, main in self._servers.items():
            main.global_block().ops[0].set_attr("endpoint", endpoint)
            main.global_block().ops[0].set_attr("endpoints", endpoints)
            main.global_block().ops[0].set_attr("digest", model)
        job = {"endpoints": endpoints, "digest": model, "trainer": trainer_id, "trainers": trainers}
        for name, value in (job | {"plan": self.plan.to_json()}).items():
            self._trainer.global_block().ops[0].set_attr(name, value)

    def get_trainer_program(self, wait_port: bool = True) -> Program:
        """Its `startup` initialises what the trainer keeps itself, which is no parameter."""
        if self._trainer is None:
            raise ProgramError("call transpile first")
        return self._trainer

    def get_pserver_program(self, endpoint: str) -> Program:
        self.get_trainer_program()
        if endpoint not in self._servers:
            raise KeyError(f"{endpoint!r} is not among the pservers {list(self._servers)}")
        return self._servers[endpoint]

    def get_startup_program(
        self,
        endpoint: str,
        pserver_program: Program | None = None,
        startup_program: Program | None = None,
    ) -> Program:
        return self.get_pserver_program(endpoint).startup

    def get_pserver_programs(self, endpoint: str) -> tuple[Program, Program]:
        return self.get_pserver_program(endpoint), self.get_startup_program(endpoint)
