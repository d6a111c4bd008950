"""The functions that models are built from. Each file's `__all__` says which are public."""

# ruff: noqa: F403
from headrace.core.layers.activations import *
from headrace.core.layers.arithmetic import *
from headrace.core.layers.branching import *
from headrace.core.layers.cells import *
from headrace.core.layers.control_flow import *
from headrace.core.layers.crf import *
from headrace.core.layers.dynamic_rnn import *
from headrace.core.layers.images import *
from headrace.core.layers.indexing import *
from headrace.core.layers.losses import *
from headrace.core.layers.many_classes import *
from headrace.core.layers.metric_op import *
from headrace.core.layers.nn import *
from headrace.core.layers.normalization import *
from headrace.core.layers.reductions import *
from headrace.core.layers.schedules import *
from headrace.core.layers.sequence import *
from headrace.core.layers.shaping import *
from headrace.core.layers.static_rnn import *
from headrace.core.layers.tensor import *
