"""Headrace: distributed training with parameter servers."""

import importlib
import sys
from typing import TYPE_CHECKING

from headrace.core import (
    backward,
    clip,
    custom,
    initializer,
    layers,
    nets,
    optimizer,
    param_attr,
    regularizer,
)
from headrace.core.backends import CPUPlace, CUDAPlace
from headrace.core.backends.base import DeviceError
from headrace.core.backward import append_backward, gradients
from headrace.core.errors import CheckpointError, JobError, ProgramError
from headrace.core.feeding import DataFeeder
from headrace.core.inputs import embedding, one_hot
from headrace.core.ir import unique_name
from headrace.core.ir.attributes import AttrType
from headrace.core.ir.defaults import (
    default_main_program,
    default_startup_program,
    name_scope,
    program_guard,
)
from headrace.core.ir.operator import Operator
from headrace.core.ir.program import Block, Program
from headrace.core.ir.variable import Parameter, Variable, VarType
from headrace.core.param_attr import ParamAttr
from headrace.core.parameters import Parameters
from headrace.core.saving.saved import ModelFileError
from headrace.core.scope import Scope, global_scope, scope_guard
from headrace.core.stacks import offer_stacks
from headrace.core.tensors import LoDTensor, SelectedRows, create_lod_tensor
from headrace.core.transpiler.api import DistributeTranspiler, DistributeTranspilerConfig
from headrace.deploy.admin import Admin
from headrace.deploy.executor import Executor
from headrace.trainer import callbacks, io, metrics
from headrace.trainer.batches import load_batch
from headrace.trainer.model import Model, load

if TYPE_CHECKING:
    from headrace import data as data
    from headrace.trainer.trainer import Trainer
else:

    def __getattr__(name):
        """`data` loads pyarrow and `Trainer` protobuf, so each is imported on first use."""
        if name == "Trainer":
            return importlib.import_module("headrace.trainer.trainer").Trainer
        if name != "data":
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        return importlib.import_module("headrace.data")


__version__ = "0.1.0.dev0"

__all__ = [
    "Admin",
    "AttrType",
    "Block",
    "CPUPlace",
    "CUDAPlace",
    "CheckpointError",
    "DataFeeder",
    "DeviceError",
    "DistributeTranspiler",
    "DistributeTranspilerConfig",
    "Executor",
    "JobError",
    "LoDTensor",
    "Model",
    "ModelFileError",
    "Operator",
    "ParamAttr",
    "Parameter",
    "Parameters",
    "Program",
    "ProgramError",
    "Scope",
    "SelectedRows",
    "Trainer",
    "VarType",
    "Variable",
    "append_backward",
    "backward",
    "callbacks",
    "clip",
    "create_lod_tensor",
    "custom",
    "default_main_program",
    "default_startup_program",
    "embedding",
    "global_scope",
    "gradients",
    "initializer",
    "io",
    "layers",
    "load",
    "load_batch",
    "metrics",
    "name_scope",
    "nets",
    "one_hot",
    "optimizer",
    "param_attr",
    "program_guard",
    "regularizer",
    "scope_guard",
    "unique_name",
]

# So that `from headrace.optimizer import Adam` works, as it does in Fluid.
for _name in __all__:
    if isinstance(globals().get(_name), type(sys)):
        sys.modules[f"{__name__}.{_name}"] = globals()[_name]

offer_stacks()
