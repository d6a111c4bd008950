"""The workloads on eager PyTorch, with its fused LSTM and optimizers, in full float32."""

from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from workloads import DENSE_FEATURES, PIXELS, SLOTS


@contextmanager
def training(workload, device):
    """Gives a function that makes a feed of a batch, and one that trains on a feed."""
    torch.backends.cudnn.allow_tf32 = False  # For matmuls it is off by default.
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    with torch.device(device):
        model = {"lstm": Lstm, "bow": Bow, "ctr": Ctr, "mlp": Mlp}[workload.name](workload)
    optimizer = _optimizer(workload, model.parameters())

    def feed(batch):
        """As from a DataLoader with pin_memory, whose work is not timed."""
        if workload.name == "lstm":
            batch = batch | {"ids": _padded(batch["ids"], batch["lengths"])}
        tensors = {name: torch.from_numpy(x) for name, x in batch.items()}
        return {name: x if device == "cpu" else x.pin_memory() for name, x in tensors.items()}

    def step(feed):
        inputs = {name: x.to(device, non_blocking=True) for name, x in feed.items()}
        label = inputs.pop("label")
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(**inputs), label)
        loss.backward()
        optimizer.step()
        return loss.item()

    yield feed, step


class Lstm(nn.Module):
    """Padded input reaches the fused kernels of both cuDNN and oneDNN."""

    def __init__(self, workload):
        super().__init__()
        self.table = nn.Embedding(workload.rows, workload.width)
        self.lstm = nn.LSTM(workload.width, workload.hidden, batch_first=True)
        self.head = _head(workload, workload.hidden, 0)

    def forward(self, ids, lengths):
        states, _ = self.lstm(self.table(ids))
        return self.head(states[torch.arange(len(states), device=ids.device), lengths - 1])


class Bow(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.table = nn.EmbeddingBag(workload.rows, workload.width, mode="sum", sparse=True)
        self.head = _head(workload, workload.width, 1)

    def forward(self, ids, lengths):
        return self.head(self.table(ids, lengths.cumsum(0) - lengths) / lengths[:, None].sqrt())


class Ctr(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.table = nn.Embedding(workload.rows, workload.width, sparse=True)
        self.head = _head(workload, SLOTS * workload.width + DENSE_FEATURES, 3)

    def forward(self, ids, dense):
        return self.head(torch.cat([self.table(ids).flatten(1), dense], 1))


class Mlp(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.head = _head(workload, PIXELS, 2)

    def forward(self, dense):
        return self.head(dense)


def _head(workload, inputs, depth):
    sizes = [inputs, *[workload.hidden] * depth, workload.classes]
    stages = [stage for a, b in pairwise(sizes) for stage in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*stages[:-1])


def _optimizer(workload, parameters):
    if workload.name == "lstm":
        return torch.optim.Adam(parameters, workload.rate, fused=True)
    if workload.name == "mlp":
        return torch.optim.SGD(parameters, workload.rate, momentum=0.9, fused=True)
    return torch.optim.Adagrad(parameters, workload.rate)


def _padded(ids, lengths):
    matrix = np.zeros((len(lengths), lengths.max()), np.int64)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = ids
    return matrix
