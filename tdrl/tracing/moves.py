"""The moves that runtime.cpp plays: copies, and calls of compiled programs."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from tdrl.tracing.program import Program
from tdrl.tracing.tape import as_bytes

MOVE = struct.Struct("5Q")  # function, to, from, bytes, cursor
Copies = Mapping[UntypedStorage, UntypedStorage]


def copying(targets: Iterable[UntypedStorage], sources: Iterable[UntypedStorage]) -> bytes:
    """Return the moves that fill each target from its source."""
    pairs = zip(targets, sources, strict=True)
    return b"".join(MOVE.pack(0, a.data_ptr(), b.data_ptr(), a.nbytes(), 0) for a, b in pairs)


class Row:
    """One run of a program, on `copies` of its storages where there are any.

    The cursors are those of the inputs, then of the reported outputs, then of the random numbers.

    Attributes:
        moves: They feed the program, call it, and take its outputs. They hold until memory moves.
        errors: What torch raised in it. A block with any has to be done again, in plain sight.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Tensor], reported: int | None, copies: Copies
    ) -> None:
        self.outputs, self.errors = program.outputs[:reported], list[Exception]()
        self.sizes = [output.numel() for output in self.outputs]
        draws = program.draws()
        self.draws = [(fill, _bytes_of(spare)) for fill, spare, _ in draws]
        self.noise = sum(place.nbytes for _, _, place in draws)
        self.draws_in_bulk = program.draws_in_bulk
        addresses = [copies.get(storage, storage).data_ptr() for storage in program.storages]
        self._table = (ctypes.c_void_p * len(addresses))(*addresses)
        self._function = program.address or self._callback(program.on_copies(copies))

        last = len(inputs) + len(self.outputs)
        fed = [*enumerate(inputs), *((last, place) for _, _, place in draws)]
        moves = [(0, place.data_ptr(), 0, place.nbytes, cursor) for cursor, place in fed]
        address = ctypes.cast(self._function, ctypes.c_void_p).value or 0
        moves.append((address, ctypes.addressof(self._table), 0, 0, 0))
        for cursor, output in enumerate(self.outputs, len(inputs)):
            moves.append((0, 0, output.data_ptr(), output.nbytes, cursor))
        self.moves = b"".join(MOVE.pack(*move) for move in moves)

    def _callback(self, run: Callable[[], object]) -> Any:
        errors = self.errors

        def call(_: int) -> None:
            try:
                run()
            except Exception as error:
                errors.append(error)

        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(call)


class Block:
    """The memory that some rows read and fill, one after the other.

    Attributes:
        outputs: For each reported output, the entries of all rows.
        cursors: How far the moves have come in each piece of that memory.
    """

    def __init__(self, rows: Sequence[Row], columns: Sequence[Tensor]) -> None:
        self._rows, self._columns = rows, [column.contiguous() for column in columns]
        sizes = map(sum, zip(*[row.sizes for row in rows], strict=True))
        pairs = zip(sizes, rows[0].outputs, strict=True)
        self.outputs = [output.new_empty(size) for size, output in pairs]
        self._noise, self._drawn = bytearray(sum([row.noise for row in rows])), 0
        self.rewind()

    def rewind(self) -> None:
        """Set the cursors to the first row."""
        addresses = [*map(Tensor.data_ptr, self._columns), *map(Tensor.data_ptr, self.outputs)]
        if self._noise:
            addresses.append(ctypes.addressof(ctypes.c_char.from_buffer(self._noise)))
        self.cursors = (ctypes.c_void_p * len(addresses))(*addresses)

    def draw(self, part: slice) -> None:
        """Draw the random numbers of the next part of the rows."""
        rows, noise, start = self._rows[part], memoryview(self._noise), self._drawn
        self._drawn += sum([row.noise for row in rows])
        if self._drawn > start and all(row.draws_in_bulk for row in rows):
            torch.frombuffer(noise[start : self._drawn], dtype=torch.float32).normal_()
        else:
            for row in rows:
                for fill, drawn in row.draws:
                    fill()
                    noise[start : (start := start + len(drawn))] = drawn

    def prepare(self, part: slice) -> bytes:
        """Call `draw`, and return the moves of that part."""
        self.draw(part)
        return b"".join([row.moves for row in self._rows[part]])


def _bytes_of(tensor: Tensor) -> memoryview:
    return np.asarray(as_bytes(tensor.untyped_storage())).data
