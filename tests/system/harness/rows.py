"""Compares rows from different engines, which agree on values but not on Arrow's types or on order."""

from collections import Counter

import pyarrow as pa
from pyarrow import types


def values(array):
    """Hashable, and equal exactly when the values are. Times are numbers, since Python's years end at 9999."""
    kind = array.type
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in values(chunk)]
    if isinstance(array, pa.ExtensionArray):
        return values(array.storage)
    if types.is_dictionary(kind):
        return values(array.dictionary_decode())
    if types.is_timestamp(kind):
        return array.cast(pa.timestamp("us", kind.tz)).cast(pa.int64()).to_pylist()
    if types.is_date32(kind):
        return array.cast(pa.int32()).to_pylist()
    if types.is_floating(kind):
        return [None if number is None else repr(number) for number in array.to_pylist()]
    if not types.is_nested(kind):
        return array.to_pylist()
    if types.is_struct(kind):
        names = [child.name for child in kind]
        nested = [frozenset(zip(names, row, strict=True)) for row in zip(*map(values, array.flatten()), strict=True)]
    else:
        offsets, collect = array.offsets.to_pylist(), frozenset if types.is_map(kind) else tuple
        items = list(zip(*map(values, array.values.flatten()), strict=True)) if types.is_map(kind) else values(array.values)
        nested = [collect(items[start:end]) for start, end in zip(offsets, offsets[1:], strict=False)]
    return [value if is_valid else None for value, is_valid in zip(nested, array.is_valid().to_pylist(), strict=True)]


def bag(rows):
    """The rows of an Arrow table, or of any iterable of tuples, as a multiset."""
    return Counter(zip(*map(values, rows.columns), strict=True) if isinstance(rows, pa.Table) else rows)


def sort_alike(a, b):
    """A quick proof of equality for large tables of plain numbers."""
    if a.schema.types != b.schema.types or not all(types.is_integer(kind) or types.is_decimal(kind) for kind in a.schema.types):
        return False
    order = [(name, "ascending") for name in a.column_names]
    return a.sort_by(order).columns == b.sort_by(order).columns


def assert_same(actual, expected, what="the rows"):
    if isinstance(expected, pa.Table):
        assert sorted(actual.column_names) == sorted(expected.column_names), what
        actual = actual.select(expected.column_names)
        if sort_alike(actual, expected):
            return
    actual, expected = bag(actual), bag(expected)
    if dict(actual) != dict(expected):
        missing, extra = list((expected - actual).elements()), list((actual - expected).elements())
        raise AssertionError(f"{what}: {len(missing)} missing, {len(extra)} extra\n- {missing[:2]!r:.1500}\n+ {extra[:2]!r:.1500}")
