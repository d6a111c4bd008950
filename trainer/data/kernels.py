"""The two loops over bytes that Arrow does not offer. They release the GIL."""

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.backends.host import host_kernel
from headrace.core.kernels.dialect import Array, int64, uint64
from headrace.core.primitives.indices import Index

LONGEST_ROW = 16 << 20
# The kinds of record. Arrow's parser would misread a LOOSE one: it has spaces before a quoted
# cell, or a cell that starts with a quotation mark and is not quoted.
BLANK, PLAIN, LOOSE = range(3)


def find_records(data: bytes, separator: str, tabs: int, final: bool) -> Index:
    """A row for each whole record at the start of `data`: its end, its last line and its kind.

    With no `separator` a record is a line. `tabs` is the number in a row of a TSV file, or 0.
    """
    text, capacity = np.frombuffer(data, np.uint8), len(data) // 64 + 1
    while True:
        found = np.empty((capacity, 3), np.int64)
        code = ord(separator) if separator else -1
        count = _scan(text, code, tabs, int(final), LONGEST_ROW, found.ravel())
        if count < capacity:
            return found[:count]
        capacity *= 8


def hash_cells(data: HostArray, offsets: HostArray, seeds: Index) -> Index:
    """An id from 0 to 2**63 - 1 for each cell. The cells are equally long runs, one per seed."""
    ids = np.empty(len(offsets) - 1, np.int64)
    _hash(data, offsets, seeds, ids)
    return ids


@host_kernel
def _scan(text: Array, separator: int, tabs: int, final: int, longest: int, found: Array) -> int:
    tab, newline, carriage, dos_end, space, quote = 9, 10, 13, 26, 32, 34
    blank, plain, loose = 0, 1, 2
    size, count, lines, start = len(text), 0, 0, 0
    while start < size and 3 * count < len(found):
        k = start
        while k < size and (text[k] in (space, tab, dos_end, quote) or text[k] == separator):
            k += 1
        kind = blank if k == size or text[k] in (newline, carriage) else plain
        k = start
        while True:
            while k < size and text[uint64(k)] not in (newline, carriage, quote):
                k += 1
            if k == size or text[k] != quote:
                break
            before = k - 1
            while before >= start and text[before] == space and separator != space:
                before -= 1
            if separator >= 0 and (before < start or text[before] == separator):
                close, breaks, inner = k + 1, 0, 0
                while close < size:
                    if text[close] == quote:
                        if close + 1 == size or text[close + 1] != quote:
                            break
                        close += 1
                    inner += text[close] == separator
                    breaks += text[close] == carriage
                    breaks += text[close] == newline and text[close - 1] != carriage
                    close += 1
                after = close + 1
                while after < size and text[after] == space and separator != space:
                    after += 1
                if after >= size and not final and close - k < longest:
                    return count
                ends = after >= size or text[after] in (newline, carriage)
                quoted = close < size and close - k < longest and (ends or text[after] == separator)
                # Many programs quote nothing in TSV. Two stray marks then enclose whole rows.
                quoted = quoted and not (tabs and breaks and inner == tabs * breaks)
                if kind != blank and (before < k - 1 or not quoted):
                    kind = loose
                if quoted:
                    k, lines = close, lines + breaks
            k += 1
        if not final and (k == size or (k + 1 == size and text[k] == carriage)):
            return count
        if k + 1 < size and text[k] == carriage and text[k + 1] == newline:
            k += 1
        start, lines = k + (k < size), lines + 1
        found[3 * count], found[3 * count + 1], found[3 * count + 2] = start, lines, kind
        count += 1
    return count


@host_kernel
def _hash(text: Array, offsets: Array, seeds: Array, ids: Array) -> None:
    """FNV-1a, then MurmurHash3's finaliser. Exported models rely on it never changing."""
    space, apostrophe, comma, minus, point, zero, nine = 32, 39, 44, 45, 46, 48, 57
    run = len(ids) // len(seeds)
    for column in range(len(seeds)):
        for cell in range(column * run, (column + 1) * run):
            start, end = int64(offsets[cell]), int64(offsets[cell + 1])
            # Integers are often saved as floats or with their thousands marked: 1,250.00 is 1250.
            stop = end - 1
            while stop > start and text[stop] == zero:
                stop -= 1
            if not (start < stop < end - 1 and text[stop] == point) or stop == end - 4:
                stop = end  # 1.000 may be a thousand.
            mark = text[stop - 4] if stop - start > 4 else zero
            grouped = mark in (space, apostrophe, comma)
            is_whole = grouped or stop < end
            if is_whole:
                first = start + (text[start] == minus)
                is_whole = first < stop and (not grouped or zero < text[first] <= nine)
                for k in range(first, stop):
                    marked = grouped and (stop - k) % 4 == 0
                    is_whole &= text[k] == mark if marked else zero <= text[k] <= nine
            value = uint64(seeds[column])
            for k in range(start, stop if is_whole else end):
                if not (is_whole and grouped and text[uint64(k)] == mark):
                    value = (value ^ uint64(text[uint64(k)])) * uint64(0x100000001B3)
            value = (value ^ (value >> uint64(33))) * uint64(0xFF51AFD7ED558CCD)
            value = (value ^ (value >> uint64(33))) * uint64(0xC4CEB9FE1A85EC53)
            ids[cell] = int64((value ^ (value >> uint64(33))) >> uint64(1))
