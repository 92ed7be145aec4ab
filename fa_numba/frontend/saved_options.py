"""Copies the options that a data loader may refill between a forward pass and its backward pass."""

from __future__ import annotations

import math
from typing import Any

from fa_numba.block_mask import BlockMask
from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import HOST, Call, bind
from fa_numba.frontend.mods import argument_name
from fa_numba.frontend.options import INDICES


def with_own_copies(options: dict[str, Any], call: Call) -> dict[str, Any]:
    """A call's traced options, with copies of its integer and boolean arrays, except masks that outnumber q."""
    most = max(math.prod(call.arrays["q"].shape), 1)
    own = {
        name: array
        for name, array in call.arrays.items()
        if array.dtype.kind in "biu" and (name in INDICES or math.prod(array.shape) <= most)
    }
    shared = {name: array for name, array in own.items() if call.device is HOST or name not in call.on_host}
    if distinct := {id(array): array for array in shared.values()}:  # both sides often have one array of offsets
        numbered = bind({str(number): array for number, array in enumerate(distinct.values())}, {})
        copies = dict(zip(distinct, plans.run(planners.copies, numbered).values(), strict=True))
        own |= {name: copies[id(array)] for name, array in shared.items()}
    saved = {name: own.get(name, value) for name, value in options.items()}
    if "block_mask" in own:
        saved["block_mask"] = BlockMask(own["block_mask"], options["block_mask"].block_size)
    if mod_args := options.get("mod_args"):
        saved["mod_args"] = {name: own.get(argument_name(name), value) for name, value in mod_args.items()}
    return saved
