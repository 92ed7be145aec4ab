"""The kernels of a case's two passes, without running them."""

from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import bind
from fa_numba.runtime.arguments import signature
from tests.cards import Collector
from tests.cases import forward_only
from tests.targets import Interpreted
from tools.ptx_interpreter import HOPPER


def compiled_kernels(backend, case, card=HOPPER):
    target = Interpreted(backend, card)
    target.device = Collector(card)
    target.results(**case.inputs())
    return target.device.binaries


def planned_kernels(target, case):
    """What tells one compiled kernel from another, for each launch of both passes."""
    inputs = case.inputs()
    if "bias" in inputs:  # whether its gradient is a sum over the batch or the heads may choose the kernel
        inputs["bias"] = inputs["bias"][0, 0]
    arguments = target.arguments(**inputs)
    arrays = {name: arguments.pop(name) for name in "qkv"}
    call = bind(dict(arrays), forward_only(arguments) | {"return_lse": True})
    forward, _, sizes = plans.plan_for(planners.forward, call)
    saved = {result.name: call.device.empty(sizes[result.shape], result.dtype)[0] for result in forward.results}
    backward, _, _ = plans.plan_for(planners.backward, bind(arrays | saved, arguments))
    return kernels_in(forward.executable) | kernels_in(backward.executable)


def kernels_in(executable):
    return {(launch.spec, signature(launch.arguments)) for launch in executable.kernels}
