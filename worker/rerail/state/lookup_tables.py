"""Mutable lookup tables. Each rank keeps its own."""

import zlib
from collections.abc import Iterable, Sequence

import tensorflow as tf

from rerail.frameworks import tables
from rerail.frameworks.functions import Traced
from rerail.state import upgrades

Contents = list[tuple[tf.Tensor, tf.Tensor]]
"""Each table's keys and values."""


class LookupTables:
    """Those that the step or an input pipeline uses, or that are among the attributes of `holders`."""

    def __init__(self, step: Sequence[Traced], pipelines: Sequence[Traced], holders: Iterable[object]) -> None:
        held = [value for holder in holders for value in (holder, *getattr(holder, "__dict__", {}).values())]
        found = [*tables.used_by([*step, *pipelines]), *(value for value in held if isinstance(value, tables.MUTABLE))]
        self._tables = list({id(table): table for table in found}.values())
        self._pipelines = pipelines

    def __bool__(self) -> bool:
        return bool(self._tables)

    def unrestorable(self) -> str | None:
        for table in tables.written_by(self._pipelines, self._tables):
            return (
                f"the input pipeline changes the lookup table {tables.name(table)}, and runs ahead of the step: "
                "change the table before training, or in a callback"
            )
        return None

    def capture(self) -> Contents:
        return [tuple(table.export()) for table in self._tables]

    def checksum(self) -> int:
        parts = [zlib.crc32(tf.io.serialize_tensor(part).numpy()) for pair in self.capture() for part in pair]
        return zlib.crc32(repr(parts).encode())

    def restore(self, contents: Contents) -> list[str]:
        """Returns the names of the tables for which nothing that fits was saved."""
        if len(contents) != len(self._tables):
            return list(map(tables.name, self._tables))
        lost = []
        for table, (keys, values) in zip(self._tables, contents, strict=True):
            try:
                tf.raw_ops.LookupTableImportV2(
                    table_handle=table.resource_handle,
                    keys=upgrades.tensor(keys, table.key_dtype),
                    values=upgrades.tensor(values, table.value_dtype),
                )
            except tf.errors.InvalidArgumentError:
                lost.append(tables.name(table))
        return lost
