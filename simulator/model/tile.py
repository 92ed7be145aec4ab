"""A matrix in SRAM. It has values when the machine computes, and only a shape when it counts."""

from __future__ import annotations

from numbers import Real
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from simulator.errors import ScheduleError
from simulator.model.memory import Allocation, Memory

Shape = tuple[int, int]


class Tile(NDArrayOperatorsMixin):
    """Arithmetic, `@` and NumPy's elementwise functions work as on a 2-D array.

    Every result is a new tile that takes room. In-place operators, `out=` and the methods that return nothing take
    none.
    """

    __slots__ = ("_allocation", "_memory", "_values", "shape")

    def __init__(self, memory: Memory, shape: Shape, values: Any = None, allocation: Allocation | None = None) -> None:
        self.shape = shape
        self._memory = memory
        self._values = values
        self._allocation = allocation or memory.allocate(memory.sram, shape[0] * shape[1])

    @property
    def T(self) -> Tile:
        """The transpose, as a view that takes no room."""
        values = resident_values(self)
        return Tile(self._memory, self.shape[::-1], None if values is None else values.T, self._allocation)

    def row_max(self) -> Tile:
        return self._reduce_rows(np.maximum)

    def row_sum(self) -> Tile:
        return self._reduce_rows(np.add)

    def row_dot(self, other: Tile) -> Tile:
        """rowsum(self * other), without holding the product."""
        mine, theirs = resident_values(self), resident_values(other)
        _require_shape(other.shape, self.shape)
        self._charge(2)
        return Tile(self._memory, (self.shape[0], 1), None if mine is None else np.vecdot(mine, theirs)[:, None])

    def add_product(self, left: Tile, right: Tile) -> None:
        """self += left @ right, without holding the product."""
        mine = resident_values(self)
        shape, product = _multiply(left, right)
        _require_shape(shape, self.shape)
        if mine is not None:
            mine += product

    def exp_minus(self, shift: Tile) -> None:
        """self = exp(self - shift), where a masked entry gives 0 even if its whole row is masked."""
        mine, theirs = self._update_from(shift, flops=2)
        self._memory.tally["exponentials"] += self.shape[0] * self.shape[1]
        if mine is not None:
            mine[...] = np.where(mine == -np.inf, 0.0, np.exp(mine - theirs))

    def normalise(self, total: Tile) -> None:
        """self /= total, where a row that saw no key stays 0."""
        mine, theirs = self._update_from(total, flops=1)
        if mine is not None:
            np.divide(mine, theirs, out=mine, where=theirs != 0)

    def assign(self, other: Tile) -> None:
        """Overwrites this tile: the way to carry a value from one iteration to the next."""
        mine, theirs = self._update_from(other, flops=0)
        if mine is not None:
            mine[...] = theirs

    def peek(self) -> np.ndarray | None:
        """A copy of the values, to print or plot; None when the machine only counts."""
        values = resident_values(self)
        return None if values is None else values.copy()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Tile:
        (target,) = options.pop("out", (None,))[:1]
        if method != "__call__" or options or ufunc.nout != 1 or (ufunc.signature and ufunc is not np.matmul):
            raise ScheduleError(f"a tile supports @ and plain elementwise calls, not this use of {ufunc.__name__}")
        if ufunc is np.matmul:
            shape, values = _multiply(*operands)
        else:
            arguments = [x if not isinstance(x, Tile) and isinstance(x, Real) else resident_values(x) for x in operands]
            shape = _broadcast([x.shape for x in (*operands, target) if isinstance(x, Tile)])
            values = ufunc(*arguments) if self._memory.computes else None
            self._memory.tally["flops"] += shape[0] * shape[1]
            if ufunc in (np.exp, np.exp2):
                self._memory.tally["exponentials"] += shape[0] * shape[1]
        if target is None:
            return Tile(self._memory, shape, values)
        destination = resident_values(target)
        _require_shape(shape, target.shape)
        if destination is not None:
            destination[...] = values
        return target

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise ScheduleError("a tile cannot become a NumPy array, which would escape the count; peek() shows its values")

    def __bool__(self) -> NoReturn:
        raise ScheduleError("a schedule cannot branch on a tile: it has no values when the machine only counts")

    def __repr__(self) -> str:
        return f"<Tile {self.shape[0]} x {self.shape[1]}{'' if self._allocation.held else ', evicted'}>"

    def _charge(self, flops_per_word: int) -> None:
        self._memory.tally["flops"] += flops_per_word * self.shape[0] * self.shape[1]

    def _reduce_rows(self, ufunc: np.ufunc) -> Tile:
        values = resident_values(self)
        self._charge(1)
        reduced = None if values is None else ufunc.reduce(values, axis=1, keepdims=True)
        return Tile(self._memory, (self.shape[0], 1), reduced)

    def _update_from(self, other: Tile, flops: int) -> tuple[Any, Any]:
        values = resident_values(self), resident_values(other)
        _require_shape(_broadcast([self.shape, other.shape]), self.shape)
        self._charge(flops)
        return values


def resident_values(tile: object) -> Any:
    """Returns a tile's values, or None when only counting. Raises unless the tile is in SRAM."""
    if not isinstance(tile, Tile):
        raise ScheduleError(f"only tiles in SRAM can be computed on, not a {type(tile).__name__}: load it first")
    if not tile._allocation.held:
        raise ScheduleError(
            f"a {tile.shape[0]} x {tile.shape[1]} tile is no longer in SRAM: it was freed, or the iteration that made "
            "it has ended. To carry a value across iterations, make its tile before the loop and update it in place"
        )
    return tile._values


def _multiply(left: Tile, right: Tile) -> tuple[Shape, Any]:
    a, b = resident_values(left), resident_values(right)
    (rows, inner), (right_inner, columns) = left.shape, right.shape
    if inner != right_inner:
        raise ScheduleError(f"cannot multiply tiles of shapes {left.shape} and {right.shape}")
    tally, flops = left._memory.tally, 2 * rows * inner * columns
    tally["flops"] += flops
    tally["matmul_flops"] += flops
    tally["left_operand_words"] += rows * inner * left._allocation.loaded
    return (rows, columns), None if a is None else a @ b


def _broadcast(shapes: list[Shape]) -> Shape:
    # np.broadcast_shapes would take longer than the rest of a counted operation.
    rows = columns = 1
    for height, width in shapes:
        if (height != rows and height != 1 != rows) or (width != columns and width != 1 != columns):
            raise ScheduleError(f"tiles of shapes {shapes} do not broadcast")
        rows, columns = max(rows, height), max(columns, width)
    return rows, columns


def _require_shape(shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise ScheduleError(f"expected a tile of shape {expected}, got {shape}")
