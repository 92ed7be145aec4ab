"""Each primitive on floats, in compiled code, against its definition on arrays. `test_kernels` has the others."""

import numpy as np
import pytest

import fa_numba
from fa_numba.tracing.bounds import simplified
from fa_numba.tracing.graph import BOOL, FLOAT, FLOAT64, FUNCTIONS, INT32, INT64
from fa_numba.tracing.on_arrays import evaluate_on_arrays
from fa_numba.tracing.terms import Term, constant, graph_of, primitive, select

EDGES = [
    0,
    -0.0,
    1,
    -1,
    0.5,
    1.5,
    -2.5,
    2.2,
    11,
    -7,
    1e-6,
    3e-8,
    30,
    -30,
    2049,
    257,
    65519,
    65520,
    1e9,
    np.inf,
    -np.inf,
]
X, Y = (grid.ravel() for grid in np.meshgrid([*EDGES, np.nan], [0, 2.2, -3, 0.5, np.inf, np.nan]))
H = Term("input", INT32, (), "h")
P = primitive("minimum", Term("input", INT32, (), "p"), X.size - 1)  # tiles overhang the queries
EXACT = ("add", "subtract", "multiply", "divide", "fmod", "minimum", "maximum")


def primitives(kind):
    """By name, each on elements of x and y, and whether it is exact."""
    x, y = (Term("load", kind, (P,), name) for name in "xy")
    terms = {op: (primitive(op, x, y), op in EXACT) for op in (*EXACT, "power")}
    terms |= {op: (primitive(op, x), True) for op in ("floor", "rint", "absolute")}
    terms |= {op: (primitive(op, x), op == "sqrt") for op in FUNCTIONS}
    terms |= {f"to {other}": (x.to(other).to(kind), True) for other in (BOOL, INT32, INT64, FLOAT, FLOAT64)}
    if kind == FLOAT:
        terms |= {half: (Term("round_to", kind, (x,), half), True) for half in ("float16", "bfloat16")}
    return {f"{name} in {kind}": pair for name, pair in terms.items()}


def defined(term):
    return evaluate_on_arrays(graph_of([term]), {"p": np.arange(X.size)}, {"x": X, "y": Y})[0]


def scores(target, terms, dtype, **arrays):
    """With one key, a row's LSE is its score. The head chooses the term."""
    score = constant(0, FLOAT)
    for head, term in enumerate(terms):
        score = select(H.equals(head), term, score)
    q, k = (np.zeros((1, len(terms), n, 16), dtype) for n in (X.size, 1))
    arguments = target.arguments(q=q, k=k, v=k, layout="bhsd", align="top_left", mod_args={"x": X, "y": Y, **arrays})
    arguments |= {"backend": None if target.kind == "cpu" else "portable", "return_lse": True}
    return target.get(fa_numba.attention(**arguments, score_mod=simplified(graph_of([score])))[1])[0]


@pytest.mark.any_backend
def test_each_primitive_agrees_with_its_definition(target):
    """The kernel compares them, since a score has too few bits for a float64."""
    table, checks = primitives(FLOAT) | primitives(FLOAT64), []
    if target.kind == "interpreted":  # which has no carry flag, for the reduction of their arguments
        table = {name: pair for name, pair in table.items() if not name.startswith(("sin", "cos"))}
    for term, is_exact in table.values():
        wanted = Term("load", term.kind, (H, P), "wanted")
        tolerance = 0 if is_exact else 8 * np.finfo(np.float32 if term.kind == FLOAT else np.float64).eps
        is_near = term.equals(wanted) | (abs(term / wanted - 1) <= tolerance) & (not is_exact)
        checks.append((is_near | ~(term.equals(term) | wanted.equals(wanted))).to(FLOAT))
    found = scores(target, checks, np.float32, wanted=np.float64([defined(term) for term, _ in table.values()]))
    assert not {name: (X[row < 0.5], Y[row < 0.5]) for name, row in zip(table, found, strict=True) if row.min() < 0.5}


@pytest.mark.any_backend
@pytest.mark.only_on("interpreted", "gpu")
def test_approximations_for_16_bit_inputs_are_close(target):
    x, y = (Term("load", FLOAT, (P,), name) for name in "xy")
    terms = [primitive(op, x) for op in ("exp", "exp2", "log", "log2", "sqrt", "tanh")]
    terms += [x / y, primitive("power", x, 1.5), primitive("power", 1.5, x)]
    for found, wanted in zip(scores(target, terms, np.float16), map(defined, terms), strict=True):
        is_score = abs(wanted) < 1e30
        np.testing.assert_allclose(found[is_score], wanted[is_score], rtol=1e-5, atol=1e-6)
