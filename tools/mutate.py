"""Plants small faults in the kernels, one at a time, and reports those that the tests miss. It needs no GPU.

    python -m tools.mutate --count 30 --seed 0
    python -m tools.mutate --only "decode/merge_splits.py:41:" --tests tests/decoding/test_hard_inputs.py

Each mutant is tested in a copy of the checkout. A survivor is either a gap in the tests, or changes no result.
"""

from __future__ import annotations

import ast
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

ROOT = Path(__file__).parents[1]
_PACKAGE = ROOT / "fa_numba"

# The tests for each folder, with those that compile the fewest kernels first.
_TRAINING = " ".join(
    f"tests/backends/test_{name}.py" for name in ("shapes", "hard_inputs", "options", "splits", "wide_heads")
)
TESTS = {
    **{
        f"backends/{name}": f"{_TRAINING} tests/variants -k interpreted-{name}"
        for name in ("hopper", "mma", "portable")
    },
    "backends/decode": "tests/decoding -k 'not cpu'",
    "algorithm": f"tests/hardware/test_softmax.py {_TRAINING} tests/decoding tests/variants -k 'not cpu'",
}
_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd}
_COMPARISONS = {ast.Lt: ast.GtE, ast.LtE: ast.Lt, ast.Gt: ast.LtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq}
_WRAPPERS = (
    "dropped",
    "dropout_scaled",
    "min",
    "max",
    "clamp",
    "abs",
)  # whose first argument could pass for the result


class Mutant(NamedTuple):
    path: Path
    node: ast.expr
    replacement: str

    def __str__(self) -> str:
        place = f"{self.path.relative_to(_PACKAGE)}:{self.node.lineno}:{self.node.col_offset}"
        return f"{place} `{ast.unparse(self.node)}` -> `{self.replacement}`"

    def source(self) -> bytes:
        lines, node = self.path.read_bytes().splitlines(keepends=True), self.node
        assert node.end_lineno is not None
        before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
        return before + f"({self.replacement})".encode() + after


def mutants_of(path: Path) -> Iterator[Mutant]:
    """Those in the functions that run on the GPU."""
    for function in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(function, ast.FunctionDef) and (function.decorator_list or function.name == "kernel"):
            for node in (node for statement in function.body for node in ast.walk(statement)):
                if replacement := _mutated(node):
                    yield Mutant(path, *replacement)


def _mutated(node: ast.AST) -> tuple[ast.expr, str] | None:
    match node:
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return node, ast.unparse(ast.BinOp(left, _OPERATORS[type(operator)](), right))
        case ast.Compare(left, [operator], right) if type(operator) in _COMPARISONS:
            return node, ast.unparse(ast.Compare(left, [_COMPARISONS[type(operator)]()], right))
        case ast.Call(ast.Name(name), [first, *_]) if name in _WRAPPERS:
            return node, ast.unparse(first)
        case ast.Expr(ast.Call() as call):  # a barrier, a release or a store
            return call, "None"
    return None


def verdict(mutant: Mutant, tests: str, seconds: float) -> str:
    """A mutant is caught by a test that fails with it, and passes without it."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "__pycache__")))
        (copy / mutant.path.relative_to(ROOT)).write_bytes(mutant.source())
        arguments = shlex.split(tests or TESTS[mutant.path.parent.relative_to(_PACKAGE).as_posix()])
        try:
            failure = _first_failure(copy, arguments, seconds)
        except subprocess.TimeoutExpired:
            return f"UNDECIDED {mutant}"
        if failure is None:
            return f"SURVIVED {mutant}"
        shutil.copy(mutant.path, copy / mutant.path.relative_to(ROOT))
        if _first_failure(copy, [failure], None):
            return f"UNDECIDED {mutant}, as {failure} fails without it too"
    return f"caught {mutant} by {failure}"


def _first_failure(checkout: Path, arguments: list[str], seconds: float | None) -> str | None:
    command = [sys.executable, "-B", "-m", "pytest", "-qx", "--tb=no", "-m", "not gpu", *arguments]
    result = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=seconds)
    if result.returncode not in (0, 1):
        raise RuntimeError(f"pytest could not run the tests:\n{result.stdout}{result.stderr}")
    failure = re.search(r"^(?:FAILED|ERROR) (.+?)(?: - .*)?$", result.stdout, re.MULTILINE)
    return failure[1] if failure else None


def main(
    count: Annotated[int, typer.Option(help="How many mutants to draw.")] = 30,
    seed: int = 0,
    only: Annotated[str, typer.Option(help="Draw among the mutants whose description has this in it.")] = "",
    tests: Annotated[str, typer.Option(help="pytest's arguments. By default, they follow the mutant's folder.")] = "",
    seconds: Annotated[float, typer.Option(help="The time limit for one mutant.")] = 1800,
    processes: int = os.cpu_count() or 1,
) -> None:
    paths = sorted(path for folder in TESTS for path in (_PACKAGE / folder).glob("*.py") if path.stem != "params")
    found = {str(mutant): mutant for path in paths for mutant in mutants_of(path) if only in str(mutant)}
    if not found:
        raise typer.BadParameter(f"no mutant has {only!r} in its description")
    drawn, caught = random.Random(seed).sample([*found.values()], min(count, len(found))), 0
    with ThreadPoolExecutor(processes) as pool:
        for future in as_completed([pool.submit(verdict, mutant, tests, seconds) for mutant in drawn]):
            print(line := future.result(), flush=True)
            caught += line.startswith("caught")
    print(f"{caught} of {len(drawn)} caught")
    raise typer.Exit(caught < len(drawn))


if __name__ == "__main__":
    typer.run(main)
