"""The workloads on eager PyTorch, with its fused LSTM and optimizers, in full float32.

A distributed job is DistributedDataParallel over gloo. Sequences are padded, which reaches the
fused kernels of both cuDNN and oneDNN.
"""

import math
from contextlib import contextmanager
from itertools import pairwise

import torch
from member import SERVER_ADDRESSES, TRAINERS
from torch import nn
from workloads import DEEP_LAYERS, SLOTS, padded


@contextmanager
def training(workload, device, member):
    torch.backends.cudnn.allow_tf32 = False  # For matmuls it is off by default.
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    with torch.device(device):
        model = MODELS[workload.model](workload)
    optimizer = _optimizer(workload, model.parameters())
    if member.mode != "local":
        address = f"tcp://{SERVER_ADDRESSES[0]}"
        torch.distributed.init_process_group("gloo", address, rank=member.rank, world_size=TRAINERS)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def feed(batch):
        """As from a DataLoader with pin_memory, whose work is not timed."""
        if workload.length and workload.model != "bow":
            batch = batch | {"ids": padded(batch)}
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
    cell = nn.LSTM

    def __init__(self, workload):
        super().__init__()
        self.table = nn.Embedding(workload.rows, workload.width)
        self.rnn = self.cell(workload.width, workload.hidden, batch_first=True)
        self.head = _head(workload, workload.hidden)

    def forward(self, ids, lengths):
        return self.head(_last(self.rnn(self.table(ids))[0], lengths))


class Gru(Lstm):
    cell = nn.GRU


class Stacked(Lstm):
    def __init__(self, workload):
        super().__init__(workload)
        self.upper = nn.LSTM(workload.hidden, workload.hidden, batch_first=True)

    def forward(self, ids, lengths):
        lower = self.rnn(self.table(ids))[0]
        mirrored = (lengths[:, None] - 1 - torch.arange(ids.shape[1])).clamp(min=0)
        flipped = lower.gather(1, mirrored[:, :, None].expand_as(lower))
        return self.head(_last(self.upper(flipped)[0], lengths))


class While(nn.Module):
    """A Python loop over an LSTM cell."""

    def __init__(self, workload):
        super().__init__()
        self.table = nn.Embedding(workload.rows, workload.width)
        self.cell = nn.LSTMCell(workload.width, workload.hidden)
        self.head = _head(workload, workload.hidden)

    def forward(self, ids, lengths):
        state, states = None, []
        for word in self.table(ids).unbind(1):
            state = self.cell(word, state)
            states.append(state[0])
        return self.head(_last(torch.stack(states, 1), lengths))


class Attention(nn.Module):
    def __init__(self, workload):
        super().__init__()
        width, size = workload.width, workload.hidden
        self.table = nn.Embedding(workload.rows, width)
        self.key, self.query = nn.Linear(width, size), nn.Linear(size, size)
        self.score, self.cell = nn.Linear(size, 1, bias=False), nn.GRUCell(2 * width, size)
        self.head = _head(workload, size)

    def forward(self, ids, lengths):
        words, beyond = self.table(ids), _beyond(ids, lengths)
        keys = self.key(words)
        state, states = torch.zeros_like(keys[:, 0]), []
        for word in words.unbind(1):
            scores = self.score(torch.tanh(keys + self.query(state)[:, None]))
            context = scores.masked_fill(beyond, -math.inf).softmax(1).mT @ words
            state = self.cell(torch.cat([word, context[:, 0]], 1), state)
            states.append(state)
        return self.head(_last(torch.stack(states, 1), lengths))


class TextCnn(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.table = nn.Embedding(workload.rows, workload.width)
        self.conv = nn.Conv1d(workload.width, workload.hidden, 3, padding=1)
        self.head = _head(workload, workload.hidden)

    def forward(self, ids, lengths):
        windows = self.conv(self.table(ids).mT).tanh()
        return self.head(windows.masked_fill(_beyond(ids, lengths).mT, -1).max(2).values)


class Bow(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.table = nn.EmbeddingBag(workload.rows, workload.width, mode="sum", sparse=True)
        self.head = _head(workload, workload.width)

    def forward(self, ids, lengths):
        return self.head(self.table(ids, lengths.cumsum(0) - lengths) / lengths[:, None].sqrt())


class Ctr(nn.Module):
    def __init__(self, workload):
        super().__init__()
        count = SLOTS if workload.model == "tables" else 1
        self.tables = nn.ModuleList(
            nn.Embedding(workload.rows, workload.width, sparse=True) for _ in range(count)
        )
        self.head = _head(workload, SLOTS * workload.width + workload.shape[0])

    def forward(self, ids, dense):
        columns = ids.chunk(len(self.tables), 1)
        slots = [table(x).flatten(1) for table, x in zip(self.tables, columns, strict=True)]
        return self.head(torch.cat([*slots, dense], 1))


class Dense(nn.Module):
    """The models whose only input is dense."""

    def __init__(self, workload):
        super().__init__()
        size, (features, *plane), stages = workload.hidden, workload.shape, []
        if workload.model == "conv":
            for a, b in pairwise([features, size, 2 * size]):
                stages += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
            stages, features = [*stages, nn.Flatten()], 2 * size * math.prod(plane) // 16
        if workload.model == "deep":
            stages, features = [nn.Linear(features, size)], size
            stages += [x for _ in range(DEEP_LAYERS) for x in (nn.Linear(size, size), nn.Tanh())]
        self.stages = nn.Sequential(*stages, *_head(workload, features))

    def forward(self, dense):
        return self.stages(dense)


MODELS = {
    "lstm": Lstm,
    "gru": Gru,
    "stacked": Stacked,
    "while": While,
    "attention": Attention,
    "text_cnn": TextCnn,
    "bow": Bow,
    **dict.fromkeys(["ctr", "tables"], Ctr),
    **dict.fromkeys(["mlp", "conv", "deep"], Dense),
}


def _last(states, lengths):
    return states[torch.arange(len(states), device=states.device), lengths - 1]


def _beyond(ids, lengths):
    return (torch.arange(ids.shape[1]) >= lengths[:, None])[:, :, None]


def _head(workload, inputs):
    sizes = [inputs, *[workload.hidden] * workload.depth, workload.classes]
    stages = [stage for a, b in pairwise(sizes) for stage in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*stages[:-1])


def _optimizer(workload, parameters):
    if workload.optimizer == "adam":
        return torch.optim.Adam(parameters, workload.rate, fused=True)
    if workload.optimizer == "momentum":
        return torch.optim.SGD(parameters, workload.rate, momentum=0.9, fused=True)
    return torch.optim.Adagrad(parameters, workload.rate)
