"""Reading tables as a Trainer would, with no model."""

from itertools import pairwise

import headrace as hr
from headrace import data

_FLOATS = data.Numbers, data.Weight


def bound(table, **fields):
    return bind(data.Dataset(table, fields))


def bind(dataset):
    """With a data layer for each field."""
    with hr.program_guard(hr.Program(), hr.Program()):
        return dataset.bind([_layer(name, field) for name, field in dataset.fields.items()])


def values(table, field):
    """The field's value for each row, as lists."""
    return [row for batch in bound(table, x=field).epoch(1000) for row in rows(batch.feed["x"])]


def rows(tensor):
    if not tensor.levels:
        return tensor.data.tolist()
    [offsets] = tensor.lod()
    return [tensor.data[a:b, 0].tolist() for a, b in pairwise(offsets)]


def saved(folder, content, name="table"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def _layer(name, field):
    is_float = isinstance(field, _FLOATS) or getattr(field, "classes", 0) is None
    depth = int(isinstance(field, data.IdList | data.Tokens))
    shape, dtype = [len(field.columns)], "float64" if is_float else "int64"
    return hr.layers.data(name, shape, dtype=dtype, lod_level=depth)
