"""Seeded random calls of each entry of the tracer's table, as source that NumPy, PyTorch and the tracer all run."""

import inspect
import operator
import zlib
from dataclasses import dataclass, field

import numpy as np

from fa_numba.tracing.forms import FORMS

COUNT, ROW = 120, 3  # elements of an operand, and of its last axis where it has one
INTEGERS = ("int8", "uint8", "int16", "int32", "int32", "int64", "int64")
FLOATS = ("float16", "float32", "float32", "float64", "float64")
DTYPES = {"np": ("bool", *INTEGERS, "uint16", "uint32", *FLOATS), "torch": ("bool", *INTEGERS, *FLOATS, "bfloat16")}
_EDGES = (0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2, 2.5, -2.5, 2.2, 11, -7, 0.1, 1e-8, 25, -30, 100.5, 1.7e9 + 1, 1e-18, 1e18)
_NUMBERS = (
    0,
    1,
    2,
    3,
    -1,
    -3,
    7,
    31,
    40,
    300,
    2**40,
    True,
    0.0,
    0.1,
    0.5,
    1.5,
    2.0,
    2.2,
    -2.0,
    12.0,
    1.7e9 + 2,
    np.inf,
)
_OPERANDS = {"input", "other", "a", "b", "x", "y", "min", "max", "a_min", "a_max", "exponent", "value", "fill_value"}
_OPTIONS = {
    "alpha": ("1", "2", "-3", "0.5"),
    "beta": ("1", "2.5"),
    "threshold": ("20", "1.0"),
    "rounding_mode": ("None", "'floor'", "'trunc'"),
    "approximate": ("'none'", "'tanh'"),
    "inplace": ("False", "True"),
    "decimals": ("0",),
    "size": ("()",),
    "device": ("'cpu'",),
    "axis": ("-1",),
    "dim": ("-1",),
}
ON_ROWS = ("any", "all", "sum", "dot", "matmul", "__matmul__")
_CASTS = ("astype", "to", "type_as", "int", "long", "full_like", "new_full", "masked_fill", "masked_fill_")
_MODULES = {"np.erf": "special", "torch.log_sigmoid": "F.logsigmoid"}
_MODULES |= {f"torch.{name}": "F" for name in ("relu", "silu", "gelu", "softplus")}


@dataclass
class Call:
    """`source` sets `result`. It reads `arrays` at `p`, whose dtypes are in `dtypes`, and reads `numbers`."""

    key: str
    library: str
    rng: np.random.Generator
    is_tame: bool  # whether its operands are small and positive, so that no library refuses them
    prefix: str = ""
    source: str = ""
    arrays: dict = field(default_factory=dict)
    dtypes: dict = field(default_factory=dict)
    numbers: dict = field(default_factory=dict)
    given: set = field(default_factory=set)  # the parameters that it passes

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def array(self, dtype=None):
        name, method = f"{self.prefix}x{len(self.arrays)}", self.key.partition(".")[2]
        dtype = dtype or (self.choice([*self.dtypes.values()]) if self.dtypes and self.rng.random() < 0.4 else None)
        dtype = self.dtypes[name] = dtype or self.choice(DTYPES[self.library])
        shape = (COUNT, ROW) if method in ON_ROWS else (COUNT,)
        if self.is_tame or ("float" in dtype and method in _CASTS + ON_ROWS):  # C leaves a cast out of range undefined
            values = self.rng.integers(0 if dtype == "bool" else 1, 2 if dtype == "bool" else 7, shape)
            values = values + self.rng.choice([0, 0.3, 0.5], shape) * ("float" in dtype)
        elif "int" in dtype:
            limits = np.iinfo(dtype)  # PyTorch crashes on the least integer divided by -1
            edges = 0, 1, 2, 3, 7, 8, 31, 32, 64, -1, -2, -7, limits.max, limits.min + (self.library == "torch")
            values = self.rng.choice(np.array(edges), shape)
        else:
            values = self.rng.choice([*_EDGES, np.inf, -np.inf, np.nan], shape)
        with np.errstate(all="ignore"):
            self.arrays[name] = values.astype("float32" if dtype == "bfloat16" else dtype)
        return f"{name}[p]"

    def number(self):
        is_cast = self.key.partition(".")[2] in _CASTS
        value = self.choice((1, 2, 3, 1.5, 2.2) if self.is_tame or is_cast else _NUMBERS)
        if self.rng.random() < 0.25 and abs(value) < 100:
            value = np.dtype(self.choice(INTEGERS[2:] if type(value) is int else FLOATS)).type(value)
        if self.rng.random() < 0.5:
            return f"np.{value!r}".replace("np.np.", "np.") if isinstance(value, np.generic) else f"({value!r})"
        self.numbers[name := f"{self.prefix}n{len(self.numbers)}"] = value
        return name

    def argument(self, name, is_first):
        if name in ("condition", "mask"):
            return self.array("bool")
        if name in ("dtype", "target"):
            others = (self.array(), "'cpu'") if name == "target" and self.rng.random() < 0.5 else ()
            return self.choice(others or [f"{self.library}.{dtype}" for dtype in DTYPES[self.library]])
        if name not in _OPERANDS:
            return self.choice(_OPTIONS[name])
        method = self.key.partition(".")[2]
        is_reflected = f"x.{method.replace('__r', '__', 1)}" in FORMS and method.startswith("__r")
        may_be_number = not is_first or (self.arrays == {} and not self.key.startswith("x.") and len(self.given) > 1)
        may_be_number &= method not in ON_ROWS
        return self.number() if may_be_number and (is_reflected or self.rng.random() < 0.35) else self.array()


def libraries_of(key):
    namespace, name = key.split(".")
    return [namespace] if namespace != "x" else ["np"] * hasattr(np.ndarray, name) + ["torch"] * (name != "astype")


def random_calls(key, library, count, prefix=""):
    """Each parameter that has a default may be left out, and each that has a name may be passed by it."""
    rng = np.random.default_rng(zlib.crc32(f"{key} {library}".encode()))
    for number in range(count):
        call = Call(key, library, rng, is_tame=number % 3 == 2, prefix=prefix)
        parameters = [*inspect.signature(FORMS[key]).parameters.values()]
        call.given = {each.name for each in parameters if each.default is each.empty or rng.random() < 0.6}
        arguments, by_name = [], False
        for place, each in enumerate(parameters):
            may_name = each.kind != each.POSITIONAL_ONLY and (place or not key.startswith("x.")) and "__" not in key
            by_name |= each.kind == each.KEYWORD_ONLY or each.name not in call.given
            by_name |= bool(may_name and rng.random() < (0.2 if library == "torch" else 0.1))
            if each.name in call.given:
                arguments.append((f"{each.name}=" * by_name, call.argument(each.name, not place)))
        call.source = _source(call, arguments)
        if call.arrays:
            yield call


def _source(call, arguments):
    """The first operand gets a name, and is the result of an operation that works in place."""
    (keyword, first), (namespace, name) = arguments[0], call.key.split(".")
    others = [name + value for name, value in arguments[1:]]
    if name.startswith("__"):
        function, operands = (name, ["first", *others])
        if not hasattr(operator, name):
            function, operands = name.replace("__r", "__", 1), operands[::-1]
        text = f"operator.{function.strip('_') + '_' * (function in ('__and__', '__or__'))}({', '.join(operands)})"
    elif namespace == "x":
        text = f"first.{name}({', '.join(others)})"
    else:
        function = _MODULES.get(call.key, namespace)
        text = f"{function if '.' in function else f'{function}.{name}'}({', '.join([keyword + 'first', *others])})"
    is_in_place = (name.startswith("__i") and name != "__invert__") or (name.endswith("_") and "__" not in name)
    is_in_place |= others[-1:] in (["True"], ["inplace=True"])
    return f"first = {first}; result = {text}" + "; result = first" * is_in_place


def function_of(source, names, namespace):
    """A `score_mod` that runs the source, and returns its `result`."""
    scope = {"np": np, "operator": operator, "inf": np.inf, **namespace}
    exec(f"def function(score, b, h, p, j, {', '.join(names)}):\n    {source}\n    return result", scope)
    return scope["function"]
