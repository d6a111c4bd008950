"""The loops of a hash table. They check no bounds, and a slot of -1 means "no row".

The index is an open-addressed array of slot + 1, with linear probing. The rows of each bucket are
also on a ring, oldest first: node k has its neighbours at `links[2 * k]` and `links[2 * k + 1]`,
the first nodes stand for the buckets, and the others for the slots.
"""

from headrace.core.backends.host import host_kernel
from headrace.core.kernels.dialect import Array, cos, int64, log, mix, sqrt, uint64

CONSTANT, UNIFORM, NORMAL, TRUNCATED = range(4)


@host_kernel
def hash_to_buckets(keys: Array, buckets: int, out: Array) -> None:
    """By the high half of the hash. The index uses the low one."""
    for k in range(len(keys)):
        out[k] = (((mix(0, keys[k]) >> 32) & 0xFFFFFFFF) * buckets) >> 32


@host_kernel
def hash_keys(keys: Array, out: Array) -> None:
    """No two keys have the same hash."""
    for k in range(len(keys)):
        out[k] = mix(0, keys[k])


@host_kernel
def select(held: Array, used: Array, chosen: Array, end: int, slots: Array) -> int:
    """The slots before `end` that a key of a chosen bucket uses. `slots` has one place to spare."""
    count = 0
    for slot in range(end):
        bucket = (((mix(0, held[slot]) >> 32) & 0xFFFFFFFF) * len(chosen)) >> 32
        slots[count] = slot
        count += int64(used[slot] > 0) & int64(chosen[bucket])
    return count


@host_kernel
def search(hashes: Array, held: Array, slots: Array) -> None:
    """Find keys by their hashes among `held`, which is in the order of those.

    Hashes are spread evenly, so a guess by proportion lands close. Every third probe halves the
    range instead, which bounds the work for any keys.
    """
    for k in range(len(hashes)):
        low, high, wanted = 0, len(held), hashes[k]
        lowest, highest = float(uint64(mix(0, held[0]))), float(uint64(mix(0, held[high - 1])))
        slots[k], probes = -1, 0
        while low < high:
            probes += 1
            share = (float(wanted) - lowest) / (highest - lowest + 1) if probes % 3 else 0.5
            place = low + int64(min(max(share, 0.0), 1.0) * (high - 1 - low))
            found = uint64(mix(0, held[place]))
            if found == wanted:
                slots[k] = place
                break
            if found < wanted:
                low, lowest = place + 1, float(found)
            else:
                high, highest = place, float(found)


@host_kernel
def find(keys: Array, index: Array, mask: int, held: Array, slots: Array) -> None:
    """No load of the first two loops waits for another, so their cache misses overlap."""
    for k in range(len(keys)):
        slots[k] = index[mix(0, keys[k]) & mask] - 1
    for k in range(len(keys)):
        slot = slots[k]
        collides = int64(slot >= 0) & int64(held[max(slot, 0)] != keys[k])
        slots[k] = slot - collides * (slot + 2)
    for k in range(len(keys)):
        if slots[k] == -2:
            place = (mix(0, keys[k]) + 1) & mask
            while index[place] != 0 and held[index[place] - 1] != keys[k]:
                place = (place + 1) & mask
            slots[k] = index[place] - 1


@host_kernel
def enter(slots: Array, index: Array, mask: int, held: Array) -> None:
    for slot in slots:
        place = mix(0, held[slot]) & mask
        while index[place] != 0:
            place = (place + 1) & mask
        index[place] = slot + 1


@host_kernel
def strike(slots: Array, index: Array, mask: int, held: Array) -> None:
    """Later entries move up into the gap, so a table that evicts for ever probes no further."""
    for slot in slots:
        gap = mix(0, held[slot]) & mask
        while index[gap] != slot + 1:
            gap = (gap + 1) & mask
        place = (gap + 1) & mask
        while index[place] != 0:
            home = mix(0, held[index[place] - 1])
            if (place - home) & mask >= (place - gap) & mask:
                index[gap], gap = index[place], place
            place = (place + 1) & mask
        index[gap] = 0


@host_kernel
def relink(nodes: Array, rings: Array, links: Array) -> None:
    """Take each node off its ring and, if `rings` are given, put it last on that one."""
    for k in range(len(nodes)):
        node = nodes[k]
        before, after = int64(links[2 * node]), int64(links[2 * node + 1])
        if before >= 0:
            links[2 * before + 1], links[2 * after] = after, before
        if len(rings):
            last = int64(links[2 * rings[k]])
            links[2 * node], links[2 * node + 1] = last, rings[k]
            links[2 * last + 1], links[2 * rings[k]] = node, node


@host_kernel
def find_doomed(links: Array, surplus: Array, used: Array, stale: int, slots: Array) -> int:
    """The oldest of each bucket, while it has a surplus or they were last used by `stale`."""
    buckets, count = len(surplus), 0
    for bucket in range(buckets):
        slot, extra = links[2 * bucket + 1] - buckets, surplus[bucket]
        while slot >= 0 and count < len(slots) and (extra > 0 or used[slot] <= stale):
            slots[count] = slot
            count, extra = count + 1, extra - 1
            slot = links[2 * (slot + buckets) + 1] - buckets
    return count


@host_kernel
def take(rows: Array, width: int, slots: Array, out: Array) -> None:
    for k in range(len(slots)):
        target, source = uint64(k * width), uint64(slots[k] * width)
        if slots[k] >= 0:
            for j in range(uint64(width)):
                out[target + j] = rows[source + j]
        else:
            for j in range(uint64(width)):
                out[target + j] = 0


@host_kernel
def put(rows: Array, width: int, slots: Array, values: Array) -> None:
    for k in range(len(slots)):
        source, target = uint64(k * width), uint64(slots[k] * width)
        if slots[k] >= 0:
            for j in range(uint64(width)):
                rows[target + j] = values[source + j]


@host_kernel
def first_rows(
    keys: Array, places: Array, kind: int, seed: int, a: float, b: float, width: int, out: Array
) -> None:
    """Fill these places of `out` with a + b * x, for an x that is a hash of seed, key and column.

    It is 0, uniform from 0 to 1, normal, or normal and drawn again until it is within 2.
    """
    constant, uniform, normal = 0, 1, 2
    for k in places:
        row = mix(seed, keys[k])
        for j in range(width):
            bits, x = mix(row, j), 0.0
            while kind != constant:
                x = ((bits >> 32) & 0xFFFFFFFF) / 2.0**32
                if kind != uniform:
                    x = sqrt(-2 * log(1 - x)) * cos((bits & 0xFFFFFFFF) * (6.283185307 / 2.0**32))
                if kind <= normal or abs(x) <= 2:
                    break
                bits = mix(bits, 0)
            out[k * width + j] = a + b * x
