"""Writes the programs that src/interpreter.c runs. Each gives a formula's results for one signature."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.formula import OPERATIONS, Formula, Step, comparesIntegers
from puzzle.kernels.loops import Signature

ROOM_FLOATS, MOST_SLOTS = 16 * 1024, 1024
CACHED_FLOATS = 5 * 1024  # What the slots may take of the first-level cache.
CODES = ("array", "store", "constant", "scalar", "convert", "order", *OPERATIONS)
TYPES = ("float32", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
COMPARISONS = ("less", "lessEqual", "equal", "notEqual")
HEADER, INSTRUCTION = struct.Struct("P4i"), struct.Struct("5if")


def calling(loop: Any) -> bytes:
    """For a loop that was compiled for the signature."""
    return HEADER.pack(_addressOf(loop), 0, 0, 0, False)


def feeding(loop: Any, formula: Formula, signature: Signature) -> bytes | None:
    """For a loop that was compiled for float32 arrays alone, which the arguments are turned into a block at a time.

    Two integers that are compared become their order and zero. None if that would spoil another use of them.
    """
    if all(kind == (True, SINGLE) for kind in signature):
        return calling(loop)
    writer = Writer(formula, signature)
    pairs = {x: sorted(step.operands) for step in formula.steps if writer.isExact(step) for x in step.operands}
    uses = [(x, writer.isExact(step) and sorted(step.operands)) for step in formula.steps for x in step.operands]
    if any(x in pairs and pairs[x] != use for x, use in uses) or pairs.keys() & formula.results:
        return None

    for number in range(formula.arguments):
        if number not in pairs:
            writer.load(number)
        elif number == pairs[number][0]:
            writer.order(pairs[number], to=number)
        else:
            writer.emit("constant", isUniform=True, to=number)
    for index in range(len(formula.results)):
        writer.emit("array", writer.arrays + index, SINGLE.itemsize, to=formula.arguments + index)
    return writer.finish(_addressOf(loop))


def interpreting(formula: Formula, signature: Signature) -> bytes | None:
    """None if it needs more than `MOST_SLOTS` values at once."""
    writer, count = Writer(formula, signature), formula.arguments
    steps = list(enumerate(formula.steps, count))
    lastUse = {x: number for number, step in steps if not writer.isExact(step) for x in step.operands}
    lastUse |= dict.fromkeys(formula.results, -1)
    slots = {number: writer.load(number) for number in range(count) if number in lastUse}

    for number, step in steps:
        if step.operation == "constant":
            slots[number] = writer.constant(step.literal)
        elif writer.isExact(step):
            slots[number] = writer.apply(step.operation, writer.order(step.operands), writer.constant(0))
        else:
            slots[number] = writer.apply(step.operation, *(slots[x] for x in step.operands))
        writer.spent += {slots[x] for x in step.operands if lastUse.get(x) == number} - writer.uniform

    # A result that is a bare argument may lie in an array that an earlier result is stored in.
    results = [writer.emit("convert", slots[x]) if x < count else slots[x] for x in formula.results]
    for index, slot in enumerate(results):
        writer.emit("store", slot, writer.arrays + index, to=0)
    return writer.finish()


class Writer:
    """Lists instructions, and deals out the slots. The first ones are set aside for the arguments and the results."""

    def __init__(self, formula: Formula, signature: Signature) -> None:
        self._formula, self._signature = formula, signature
        self._types = [dtype for _, dtype in signature]
        self._once: list[bytes] = []
        self._each: list[bytes] = []
        self._constants: dict[bytes, int] = {}
        self._slots = formula.arguments + len(formula.results)
        self.arrays = sum(isArray for isArray, _ in signature)
        self.uniform: set[int] = set()  # The slots that are filled once, and must last through all the blocks.
        self.spent: list[int] = []

    def emit(self, code: str, *fields: int, isUniform: bool = False, to: int | None = None, literal: float = 0) -> int:
        """Returns the slot that it writes."""
        if to is None and self.spent and not isUniform:
            to = self.spent.pop()
        elif to is None:
            to, self._slots = self._slots, self._slots + 1
        if isUniform:
            self.uniform.add(to)
        instruction = INSTRUCTION.pack(CODES.index(code), to, *(*fields, 0, 0, 0)[:3], literal)
        (self._once if isUniform else self._each).append(instruction)
        return to

    def apply(self, operation: str, *slots: int) -> int:
        return self.emit(operation, *slots, isUniform=self.uniform.issuperset(slots))

    def constant(self, value: float) -> int:
        with np.errstate(over="ignore"):
            rounded = np.float32(value)
        if (bits := rounded.tobytes()) not in self._constants:
            self._constants[bits] = self.emit("constant", isUniform=True, literal=float(rounded))
        return self._constants[bits]

    def load(self, argument: int) -> int:
        """As floats, into its own slot."""
        if not (kind := self._kindOf(argument)):
            return self._raw(argument, to=argument)
        raw = self._raw(argument)
        return self.emit("convert", raw, 0, kind, isUniform=raw in self.uniform, to=argument)

    def isExact(self, step: Step) -> bool:
        """Whether it compares integers, which floats might not tell apart."""
        return step.operation in COMPARISONS and comparesIntegers(step, self._types)

    def order(self, arguments: Sequence[int], to: int | None = None) -> int:
        raws = [self._raw(argument) for argument in arguments]
        return self.emit("order", *raws, self._kindOf(arguments[0]), isUniform=self.uniform.issuperset(raws), to=to)

    def finish(self, loop: int = 0) -> bytes | None:
        if self._slots > MOST_SLOTS:
            return None
        # Compilers unroll by up to 64 floats.
        block = max(CACHED_FLOATS // self._slots // 64, 1) * 64 if self._slots * 64 <= ROOM_FLOATS else 16
        instructions = self._once + self._each
        header = HEADER.pack(loop, len(self._once), len(instructions), block, self._formula.keepsDenormals)
        return header + b"".join(instructions)

    def _raw(self, argument: int, to: int | None = None) -> int:
        isArray, dtype = self._signature[argument]
        place = sum(other == isArray for other, _ in self._signature[:argument])
        if isArray:
            return self.emit("array", place, dtype.itemsize, to=to)
        return self.emit("scalar", place, 0, self._kindOf(argument), isUniform=True, to=to)

    def _kindOf(self, argument: int) -> int:
        dtype = self._types[argument]
        return TYPES.index({"f": "float32", "b": "uint8"}.get(dtype.kind, dtype.name))


def _addressOf(loop: Any) -> int:
    return ctypes.cast(loop, ctypes.c_void_p).value or 0
