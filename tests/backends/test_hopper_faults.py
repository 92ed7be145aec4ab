"""A fault planted in a real kernel's PTX is caught. So the suite's silence on the sound kernels means something."""

import dataclasses
import re

import pytest

from tests.cases import Case
from tests.targets import Interpreted
from tools.ptx_interpreter import Fault, InterpretedDevice

pytestmark = pytest.mark.interpreted

MATMUL_WAIT = r"wgmma.wait_group.sync.aligned \d;"
RELEASE = r"(?<!@run )mbarrier.arrive.shared::cta.b64 _, \[%\w+\];"

# What to replace everywhere, by what, and the reports that may follow.
FAULTS = {
    "no proxy fence": (r"fence.proxy.async.shared::cta;", "", "no fence.proxy.async"),
    "no matmul fence": (r"wgmma.fence.sync.aligned;", "", "no wgmma.fence"),
    "no wait for the previous kernel": (r"griddepcontrol.wait;", "", "before griddepcontrol.wait"),
    "no opening barrier": (r"bar.sync 0;", "", "mbarrier.init"),
    "no wait for a matmul": (MATMUL_WAIT, "", "before the wait"),
    "wait for one matmul too few": (r"(wgmma.wait_group.sync.aligned) 1;", r"\1 2;", "before the wait|race"),
    "no wait for a store": (r"cp.async.bulk.wait_group.read 0;", "", "bulk store"),
    "no wait for a stage": (r"mbarrier.try_wait.parity[^;]*; @!p bra again;", "", "race|nothing wrote|arrivals"),
    "release before the wait": (
        rf"(?s)({MATMUL_WAIT})((?:(?!wgmma|\bbra\b|\n\$).)*?{RELEASE})",
        r"\2 \1",
        "race|before the wait",
    ),
    "no release": (RELEASE, "", "deadlock"),
    "no named barrier": (r"bar.sync [^,;]+, 256;", "", "race|nothing wrote"),
}
KERNELS = {
    "hopper_forward": Case(40, 660, heads=1),
    "hopper_backward": Case(660, 40, heads=1),
    "hopper_backward_dkv": Case(660, 40, heads=1, causal=True, align="top_left", features="deterministic"),
}


class Saboteur(InterpretedDevice):
    def __init__(self, kernel, pattern, replacement, seed):
        super().__init__(seed=seed)
        self.kernel, self.pattern, self.replacement = kernel, pattern, replacement

    def prepare(self, binary, blocks, parameters):
        if binary.name == self.kernel:
            ptx, places = re.subn(self.pattern, self.replacement, binary.ptx)
            assert places, "the kernel no longer has what this fault changes"
            binary = dataclasses.replace(binary, ptx=ptx)
        return super().prepare(binary, blocks, parameters)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        pytest.param(kernel, fault, marks=[pytest.mark.exhaustive] * kernel.endswith("dkv"))
        for kernel in KERNELS
        for fault in FAULTS
        if fault != "no named barrier" or kernel == "hopper_backward"  # the others' turns only keep them out of step
    ],
)
def test_planted_fault_is_caught(kernel, fault):
    pattern, replacement, report = FAULTS[fault]
    target = Interpreted("hopper")
    target.device = Saboteur(kernel, pattern, replacement, seed=0)
    with pytest.raises(Fault, match=f"{kernel}, .*({report})"):
        target.results(**KERNELS[kernel].inputs())
