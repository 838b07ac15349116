"""A sum that adds each row to its segment's entry of a table, and the gather that is its backward.

A segment may have millions of rows, one after the other. So the table holds float64, and for float64 data Kahan's
compensation beside each sum. An entry has whole SIMD vectors. Their spare lanes add up what follows the row in memory,
and are never read.
"""

import functools
from typing import Any

import numpy as np

from ....._cpu import simd
from ....._cpu.compiler.values import Value, shuffled
from ....._cpu.generic import Strategy
from ....._cpu.jit import inline, kernel, primitive
from ....._cpu.pointer import allocate, on_stack, release
from ....._cpu.sums import compensated_add
from ....._cpu.threads import Team, parallel

MOST_LANES = 8
_ROWS_AHEAD = 16
_SEGMENTS_PER_ROW = 2  # At least so many in a window, as each window reads all ids.
_LEAST_WINDOW = 1 << 14
_LEAST_WINDOWS = 4  # With fewer, the processor would often mispredict whether a row is skipped.
_MOST_CACHED = 1 << 16  # Floats. The entries of a larger table are prefetched.
_ENTRIES_AHEAD = 64


@functools.cache
def form_of(lanes: int, is_long: bool, has_groups: bool, is_mean: bool = False, is_compensated: bool = False) -> Any:
    """What a kernel is compiled for. A row of `features` takes one vector of `lanes`, unless it `is_long`."""
    members = {"lanes": lanes, "is_long": is_long, "has_groups": has_groups, "is_mean": is_mean}
    members["parts"] = 1 + is_compensated
    return Strategy.make(__name__, "Form" + "x".join(str(int(each)) for each in members.values()), **members)


@inline
def _width(form: Any, features: int) -> int:
    return (features + form.lanes - 1) // form.lanes * form.lanes if form.is_long else form.lanes


@inline
def _entry_size(form: Any, features: int) -> int:
    """An entry holds its sums, their compensations, and for a mean its number of rows."""
    return _width(form, features) * form.parts + form.is_mean


@inline
def _next_group(form: Any, group: int, groups: int) -> int:
    return (0 if group + 1 == groups else group + 1) if form.has_groups else 0


@inline
def _add_row(form: Any, entry: Any, row: Any, readable: int, features: int) -> None:
    width = _width(form, features)
    for column in range(0, width, form.lanes):
        values = simd.cast(simd.load_lanes(row + column, readable - column, form.lanes), entry)
        total = simd.load_lanes(entry + column, form.lanes, form.lanes)
        if form.parts == 2:
            excess = simd.load_lanes(entry + (width + column), form.lanes, form.lanes)
            total, excess = compensated_add(total, excess, values)
            simd.store(entry + (width + column), excess, form.lanes)
        else:
            total = total + values
        simd.store(entry + column, total, form.lanes)
    if form.is_mean:
        entry[_entry_size(form, features) - 1] += 1.0


@inline
def _add_rows(form: Any, table: Any, batch: int, low: int, high: int, window: Any, inputs: Any, sizes: Any) -> bool:
    """Fills a table with the sums of a batch's rows `[low, high)`. It stops at an id that is out of range.

    `window` has the table's first segment and their number. Rows of other segments are skipped.
    """
    first, count = window
    data, ids, kept_ids = inputs
    batches, id_batches, rows, segments, all_groups, features = sizes
    groups = all_groups if form.has_groups else 1
    entry_size = _entry_size(form, features)
    table_size = count * groups * entry_size
    for offset in range(0, table_size, simd.LANES):
        simd.store(table + offset, 0.0, simd.LANES)
    first_id = batch % id_batches * rows * groups
    offset = (batch * rows + low) * groups * features
    end = batches * rows * groups * features
    group = 0
    last_id = first_id + high * groups
    last_prefetch = last_id - _ENTRIES_AHEAD * groups if count == segments and table_size > _MOST_CACHED else 0
    for position in range(first_id + low * groups, last_id):
        if position < last_prefetch:
            simd.prefetch(table + (ids[position + _ENTRIES_AHEAD * groups] * groups + group) * entry_size)
        segment = ids[position]
        if np.uint64(segment - first) < np.uint64(count):
            if kept_ids is not None:
                kept_ids[position] = segment  # Batches that share ids write the same.
            entry = table + ((segment - first) * groups + group) * entry_size
            _add_row(form, entry, data + offset, end - offset, features)
        elif np.uint64(segment) >= np.uint64(segments):
            return False
        offset += features
        group = _next_group(form, group, groups)
    return True


@inline
def _table_size(form: Any, sizes: Any) -> int:
    """With room to be cleared in whole vectors, so that no two tables share a cache line either."""
    _, _, _, segments, groups, features = sizes
    return (segments * groups * _entry_size(form, features) + simd.LANES - 1) // simd.LANES * simd.LANES


@primitive
def _every_other(vector: Value, start: int) -> Value:
    return shuffled(vector, vector, range(start, vector.type.lanes, 2))


@inline
def _finish_scalars(
    form: Any, tables: Any, chunks: int, size: int, low: int, high: int, output: Any, counts: Any, has_counts: bool
) -> None:
    """`_finish` where an entry is one sum, perhaps with its count, so that a vector holds several."""
    entry_size = 1 + form.is_mean
    for number in range(low, high, simd.LANES // entry_size):
        readable = (high - number) * entry_size
        totals = simd.load(tables + number * entry_size, readable)
        for chunk in range(1, chunks):
            totals = totals + simd.load(tables + (chunk * size + number * entry_size), readable)
        if form.is_mean:
            divisors = simd.maximum(_every_other(totals, 1), 1.0)
            simd.store(output + number, _every_other(totals, 0) / divisors, high - number)
            if counts is not None and has_counts:
                simd.store(counts + number, divisors, high - number)
        else:
            simd.store(output + number, totals, high - number)


@inline
def _finish(form: Any, tables: Any, chunks: int, batch: int, low: int, high: int, results: Any, sizes: Any) -> None:
    """Adds up the entries `[low, high)` of a batch's tables in their order, and writes them.

    Masked stores are slow, so it writes whole vectors, and the next entry overwrites the excess.
    """
    output, counts = results
    _, id_batches, _, segments, groups, features = sizes
    width = _width(form, features)
    entry_size = _entry_size(form, features)
    table_size = _table_size(form, sizes)
    first = batch * segments * groups
    if form.lanes == 1 and form.parts == 1:
        kept_counts = None if counts is None else counts + first
        _finish_scalars(form, tables, chunks, table_size, low, high, output + first, kept_counts, batch < id_batches)
        return
    for number in range(low, high):
        entry = tables + number * entry_size
        count = 1.0
        if form.is_mean:
            count = entry[entry_size - 1]
            for chunk in range(1, chunks):
                count += entry[chunk * table_size + entry_size - 1]
            count = max(count, 1.0)
            if counts is not None and batch < id_batches:
                counts[first + number] = count
        for column in range(0, width, form.lanes):
            total = simd.load_lanes(entry + column, form.lanes, form.lanes)
            for chunk in range(1, chunks):
                total = total + simd.load_lanes(entry + (chunk * table_size + column), form.lanes, form.lanes)
            if form.is_mean:
                total = total / count
            simd.store(output + ((first + number) * features + column), total, (high - number) * features - column)


@parallel
@inline
def _sum_windows(
    first: int, last: int, form: Any, windows: int, inputs: Any, results: Any, sizes: Any, error_flag: Any
) -> None:
    """Each batch's segments are cut into so many `windows`, which take turns in a thread's table."""
    _, _, rows, segments, groups, features = sizes
    segment_size = groups * _entry_size(form, features)
    most = (segments + windows - 1) // windows
    table = allocate(most * segment_size + simd.LANES, 0.0)
    for job in range(first, last):
        batch, window = divmod(job, windows)
        low = min(window * most, segments)
        high = min(low + most, segments)
        if not _add_rows(form, table, batch, 0, rows, (low, high - low), inputs, sizes):
            error_flag[0] = 1
            break
        _finish(form, table + -low * segment_size, 1, batch, low * groups, high * groups, results, sizes)
    release(table)


@parallel
@inline
def _sum_chunks(
    first: int, last: int, form: Any, tables: Any, chunks: int, inputs: Any, sizes: Any, error_flag: Any
) -> None:
    _, _, rows, segments, _, _ = sizes
    for job in range(first, last):
        batch, chunk = divmod(job, chunks)
        table = tables + job * _table_size(form, sizes)
        low = chunk * rows // chunks
        if not _add_rows(form, table, batch, low, (chunk + 1) * rows // chunks, (0, segments), inputs, sizes):
            error_flag[0] = 1


@parallel
@inline
def _finish_chunks(first: int, last: int, form: Any, tables: Any, chunks: int, results: Any, sizes: Any) -> None:
    batches, _, _, _, _, _ = sizes
    for batch in range(batches):
        _finish(form, tables + batch * chunks * _table_size(form, sizes), chunks, batch, first, last, results, sizes)


@kernel
def add(team: Team, form: Any, chunks: int, inputs: Any, results: Any, sizes: Any) -> bool:
    """Whether the ids were in range. A thread owns whole batches, or with several `chunks` runs of a batch's rows.

    Each such run has a table of its own, so the bits depend on `chunks`, and not on the threads. With far more
    segments than rows most of the work is to clear and read the table, so a thread owns windows of the segments.
    """
    batches, _, rows, segments, groups, _ = sizes
    windows = segments // max(_SEGMENTS_PER_ROW * rows, _LEAST_WINDOW)
    windows = windows if windows >= _LEAST_WINDOWS else 1
    error_flag = on_stack(1, batches)
    error_flag[0] = 0
    if chunks == 1 and (batches >= team or windows > 1):
        jobs = batches * windows
        _sum_windows(min(team, jobs), jobs, (form, windows, inputs, results, sizes, error_flag))
    else:
        tables = allocate(batches * chunks * _table_size(form, sizes), 0.0)
        _sum_chunks(min(team, batches * chunks), batches * chunks, (form, tables, chunks, inputs, sizes, error_flag))
        _finish_chunks(team, segments * groups, (form, tables, chunks, results, sizes))
        release(tables)
    return error_flag[0] == 0


@parallel
@inline
def _gather_rows(first: int, last: int, form: Any, values: Any, ids: Any, result: Any, sizes: Any) -> None:
    """Writes the rows `[first, last)` of all batches in whole vectors, as `_finish` does. It clamps the ids."""
    batches, id_batches, rows, segments, all_groups, features = sizes
    groups = all_groups if form.has_groups else 1
    width = _width(form, features)
    readable = batches * segments * groups * features
    offset = first * groups * features
    end = last * groups * features
    for batch in range(first // rows, (last + rows - 1) // rows):
        first_id = batch % id_batches * rows * groups
        low = first_id + max(first - batch * rows, 0) * groups
        high = first_id + min(last - batch * rows, rows) * groups
        base = batch * segments * groups
        group = 0
        for position in range(low, high):
            segment = int(min(np.uint64(ids[position]), np.uint64(segments - 1)))
            source = (base + segment * groups + group) * features
            later = (base + ids[min(position + _ROWS_AHEAD, high - 1)] * groups + group) * features
            for column in range(0, width, form.lanes):
                if form.is_long:
                    simd.prefetch(values + (later + column))
                row = simd.load_lanes(values + (source + column), readable - source - column, form.lanes)
                simd.store(result + (offset + column), row, end - offset - column)
            offset += features
            group = _next_group(form, group, groups)


@kernel
def gather(team: Team, form: Any, values: Any, ids: Any, result: Any, sizes: Any) -> None:
    _gather_rows(team, sizes[0] * sizes[2], (form, values, ids, result, sizes))
