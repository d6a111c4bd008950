"""Seeded damage to bytes and to protobuf messages."""

_STRAYS = {
    bool: [False, True],
    int: [0, 1, 2, 3, 7, 33, 2**31 - 1, -1, -2, 2**40, 2**62],
    float: [0.0, -1.0, float("nan"), float("inf"), 1e300],
    str: ["", "while", "send", "table", "float16", "bool", "'); import os; ('", "x" * 5000],
    bytes: [b"", b"\0" * 7],
}


def mutated(data, rng, within=None):
    """With a few bytes changed, put in or taken out, among the first `within`."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(within or len(data), len(data)) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 5, len(data)])] = rng.randbytes(
            rng.choice([0, 1, 1])
        )
    return bytes(data)


def mutate_message(message, rng):
    """Change, repeat or remove one of its values, however deep."""
    holder, key = rng.choice(list(_places(message)))
    is_field = isinstance(key, str)
    value = getattr(holder, key) if is_field else holder[key]
    if type(value) in _STRAYS and rng.random() < 0.8:
        try:
            stray = rng.choice(_STRAYS[type(value)])
            setattr(holder, key, stray) if is_field else holder.__setitem__(key, stray)
        except ValueError:  # It does not fit the field.
            mutate_message(message, rng)
    elif is_field:
        holder.ClearField(key)
    elif rng.random() < 0.5:
        holder.append(value)
    else:
        del holder[key]


def _places(message):
    for field, value in message.ListFields():
        if field.name == "origin" or (
            field.message_type and field.message_type.GetOptions().map_entry
        ):
            continue
        yield message, field.name
        repeated = hasattr(value, "append")
        for k, item in enumerate(value if repeated else [value]):
            if repeated:
                yield value, k
            if field.message_type:
                yield from _places(item)
