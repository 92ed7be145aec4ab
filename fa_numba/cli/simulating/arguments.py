"""Options that several commands share, and the parsing of sizes, lists and ranges."""

import re
from itertools import product
from typing import Annotated, Any

import typer

DEFAULT_GPU = "H100"

DtypeOption = Annotated[str, typer.Option(help="The type of a word, for sizes given in bytes or as a GPU.")]
KeysOption = Annotated[str | None, typer.Option(help="Number of keys.", show_default="n")]
ValueSizeOption = Annotated[int | None, typer.Option(help="Dimension of a value.", show_default="d")]
CausalOption = Annotated[bool, typer.Option("--causal", help="Mask keys after the query.")]
WindowOption = Annotated[str | None, typer.Option(help="LEFT,RIGHT; leave a side empty to open it.")]
BackwardOption = Annotated[bool, typer.Option("--backward", help="The backward pass.")]
BatchOption = Annotated[int, typer.Option(help="Sequences in the batch.")]
HeadsOption = Annotated[int, typer.Option(help="Query heads.")]

_MULTIPLIERS = {"": 1, "k": 2**10, "m": 2**20}


def mask_and_keys(n_k: str | None, d_v: int | None, causal: bool, window: str | None) -> dict[str, Any]:
    """The simulator's arguments for --n-k, --d-v, --causal and --window."""
    return {"n_k": n_k and one_value("n-k", n_k), "d_v": d_v, "causal": causal, "window": _window(window)}


def values(name: str, text: str, dtype: str = "") -> Any:
    """Parses an option to one value, or to a list if it is a list or a range."""
    if re.search(r",0\d", text):
        raise ValueError(f"--{name} {text}: commas separate values, so write numbers without them")
    if "," not in text and ".." not in text:
        return one_value(name, text, dtype)
    if name in ("n", "sram") and re.fullmatch(r"\d{1,3}(,\d{3})+", text):  # as tables print one number
        typer.echo(f"Note: --{name} {text} is a list. For one value, write {text.replace(',', '')}.", err=True)
    expand = _expand_blocks if name == "blocks" else _expand
    return [value for part in text.split(",") for value in expand(name, part, dtype)]


def one_value(name: str, text: str, dtype: str = "") -> Any:
    import simulator
    from simulator.model.problem import whole_number
    from simulator.running.block_rules import rule_from_name
    from simulator.units import bytes_in

    if name == "blocks":
        return rule_from_name(text.strip())
    if name == "sram":
        return whole_number(name, simulator.words(text, dtype))
    if name == "l2":
        if (size := bytes_in(text)) is None:
            raise ValueError(f"--l2 takes bytes such as 50MiB, got {text!r}")
        return whole_number(name, size)
    if name == "density":
        if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)([eE]-?\d{1,2})?\s*", text):
            raise ValueError(f"--density takes numbers above 0 and at most 1, got {text!r}")
        return float(text)
    if not (count := re.fullmatch(r"\s*(-?\d+(?:_\d+)*)([km]?)\s*", text.lower())):
        raise ValueError(f"--{name} takes whole numbers, such as 4096 or 4k, got {text!r}")
    return whole_number(name, int(count[1]) * _MULTIPLIERS[count[2]])


def _expand_blocks(name: str, text: str, dtype: str) -> list[Any]:
    """Either side of ROWSxROWS may be a range."""
    if ".." not in text or text.count("x") != 1:
        return [one_value(name, text)]
    return list(product(*(_expand("blocks' rows", side, dtype) for side in text.split("x"))))


def _expand(name: str, text: str, dtype: str) -> list[float]:
    from simulator.running.sweeps import MAX_POINTS

    ends = re.fullmatch(r"(.+?)\.\.(.+?)(?::(\d+))?", text)
    if not ends:
        return [one_value(name, text, dtype)]
    low, high = one_value(name, ends[1], dtype), one_value(name, ends[2], dtype)
    if not 0 < low <= high:
        raise ValueError(f"--{name} {text}: a range rises from a value above 0")
    if ends[3] is None:
        doubling = [low]
        while 2 * doubling[-1] < high:
            doubling.append(2 * doubling[-1])
        return [*doubling, high]
    count = int(ends[3])
    if not 2 <= count <= MAX_POINTS:
        raise ValueError(f"--{name} {text}: a range has 2 to {MAX_POINTS:,} points")
    spaced = [low * (high / low) ** (step / (count - 1)) for step in range(count)]
    return [float(f"{value:.4g}") if name == "density" else round(value) for value in spaced]


def _window(text: str | None) -> tuple[int | None, int | None] | None:
    if text is None:
        return None
    sides = re.fullmatch(r"\s*(?:(\d+)(k?))?\s*,\s*(?:(\d+)(k?))?\s*", text.lower())
    if not sides:
        raise ValueError(f"--window takes LEFT,RIGHT, such as 256,0, with neither negative; got {text!r}")
    left, right = (int(sides[side]) * _MULTIPLIERS[sides[side + 1]] if sides[side] else None for side in (1, 3))
    return left, right
