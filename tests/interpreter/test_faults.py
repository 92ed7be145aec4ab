"""Each case is a sound kernel, and the same kernel with one fault planted in it.

`<sound|faulty>` marks the difference, and `// here` the lines that the report may name.
"""

import re

import numpy as np
import pytest

from tests.interpreter.harness import binary, launch
from tools.ptx_interpreter import Fault, InterpretedDevice

SEEDS = range(6)
OWN_WORD = "mad.lo.u32 r0, t, 4, base;"
ZEROS = "mad.lo.u32 r0, t, 64, base;" + "".join(f"st.shared.v4.b32 [r0+{16 * i}], {{0, 0, 0, 0}};" for i in range(4))
MBARRIER = "@first mbarrier.init.shared.b64 [base+32768], {}; bar.sync 0;"
EXPECT = "@first mbarrier.arrive.expect_tx.shared.b64 _, [base+32768], {};"
WAIT = "mbarrier.try_wait.parity.shared.b64 p7, [base+32768], 0;"
ARRIVE = "@first mbarrier.arrive.shared::cta.b64 _, [base+32768];"
LOAD = "@first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [base+{}], [a0], 512, [base+32768];"
STORE = "@first cp.async.bulk.global.shared::cta.bulk_group [a0], [base], 512; @first cp.async.bulk.commit_group;"
DRAIN = "cp.async.bulk.wait_group.read 0;"
PUBLISH = "fence.proxy.async.shared::cta; bar.sync 0;"
DESCRIPTOR = f"shr.u32 r1, base, 4; mov.b64 d0, {{r1, {1 << 30 | 64}}};"
FENCE, FINISH = "wgmma.fence.sync.aligned;", "wgmma.wait_group.sync.aligned {};"
WGMMA = (
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{r{0}0, r{0}1, r{0}2, r{0}3}}, "
    "{{r4, r5, r6, r7}}, d0, 0, 1, 1, 0; wgmma.commit_group.sync.aligned;"
)
TILE = f"{ZEROS} {PUBLISH} {DESCRIPTOR}"
COPY = "cp.async.ca.shared.global [r0+{}], [a0], 4; cp.async.commit_group;"

CASES = {
    "load past a buffer, among others": (
        "outside a buffer of 1024 bytes",
        "ld.global.u32 r0, [a0];\n ld.global.u32 r1, [a0+<1020|1024>]; // here\n ld.global.u32 r2, [a0+4];",
    ),
    "store before a buffer": ("outside a buffer", "st.global.u8 [a0+<0|-1>], 1; // here"),
    "atomic past a buffer": ("outside a buffer", "red.global.add.u32 [a0+<0|1024>], 1; // here"),
    "truncated pointer": ("outside every buffer", "<|and.b64 a0, a0, 0xFFFFFFFF;> ld.u32 r0, [a0]; // here"),
    "store past shared memory": ("outside shared", "st.shared.u32 [base+<65532|65536>], 1; // here"),
    "store past a static array": (
        "outside shared",
        ".shared .align 4 .b8 one[16]; .shared .align 4 .b8 two[16]; st.shared.u32 [one+<12|16>], 1; // here",
    ),
    "store past a local array": ("outside local", ".local .align 4 .b8 own[8]; st.local.u32 [own+<4|8>], 1; // here"),
    "misaligned global vector": ("misaligned", "ld.global.v4.u32 {r0, r1, r2, r3}, [a0+<16|8>]; // here"),
    "misaligned shared store": ("misaligned", "st.shared.u32 [base+<4|2>], 1; // here"),
    "misaligned bulk copy": (
        "misaligned",
        f"{MBARRIER.format(1)} {EXPECT.format(512)} {LOAD.format('<16|8>')} // here",
    ),
    "one byte that nothing wrote": (
        "nothing wrote",
        f"{OWN_WORD} st.shared.u8 [r0], 1; <st.shared.u8 [r0+1], 1;|>\n ld.shared.u16 h0, [r0]; // here",
    ),
    "read of another warp's word": (
        "race",
        f"{OWN_WORD} st.shared.u32 [r0], 0; bar.sync 0; xor.b32 r1, r0, 128;\n"
        "st.shared.u32 [r0], t; <bar.sync 0;|> ld.shared.u32 r2, [r1]; // here",
    ),
    "read of another lane's word": (
        "race",
        f"{OWN_WORD} xor.b32 r1, r0, 4; st.shared.u32 [r0], t; <bar.warp.sync -1;|>\n ld.shared.u32 r2, [r1]; // here",
    ),
    "write over what another warp reads": (
        "race",
        f"{OWN_WORD} st.shared.u32 [r0], t; bar.sync 0; xor.b32 r1, r0, 128;\n"
        "ld.shared.u32 r2, [r1]; <bar.sync 0;|> st.shared.u32 [r0], 0; // here",
    ),
    "writes that share a byte": ("race", "shr.u32 r0, t, <0|1>; add.u32 r0, r0, base; st.shared.u8 [r0], t; // here"),
    "arrival in place of a wait": (
        "race",
        "@first st.shared.u32 [base], 0; bar.sync 0;\n"
        "@first st.shared.u32 [base], 1; bar.<sync|arrive> 1, 128; ld.shared.u32 r0, [base]; // here",
    ),
    "write after the arrival that hands it over": (
        "race|nothing wrote",
        f"{MBARRIER.format(1)} <@first st.shared.u32 [base], 1;|> @first mbarrier.arrive.shared.b64 _, [base+32768];\n"
        f"<|@first st.shared.u32 [base], 1;> {WAIT} ld.shared.u32 r0, [base]; // here",
    ),
    "mbarrier used before all have seen its init": (
        "mbarrier.init",
        "@first mbarrier.init.shared.b64 [base], 128; <bar.sync 0;|> mbarrier.arrive.shared.b64 _, [base]; // here",
    ),
    "barrier that waits for too many": ("deadlock", "bar.sync 1, <128|160>; // here"),
    "mbarrier that one warp skips": (
        "deadlock",
        f"{MBARRIER.format(128)} setp.lt.u32 p0, warp, <4|3>; @p0 mbarrier.arrive.shared.b64 _, [base+32768];\n"
        f"{WAIT} // here",
    ),
    "more bytes expected than come": (
        "deadlock",
        f"{MBARRIER.format(1)} {EXPECT.format('<512|528>')} {LOAD.format(0)}\n {WAIT} // here",
    ),
    "fewer bytes expected than come": (
        "race|deadlock|nothing wrote",
        f"{MBARRIER.format(1)} {EXPECT.format('<1024|512>')} {LOAD.format(0)}\n"
        f"{LOAD.format(512)} {WAIT} ld.shared.u32 r0, [base+512]; // here",
    ),
    "endless loop": ("does not end", "again: add.u32 t, t, <1|0>; setp.lt.u32 p0, t, 200; @p0 bra again; // here"),
    "bulk load read before its wait": (
        "race.*bulk load",
        f"{MBARRIER.format(1)} {EXPECT.format(512)} {LOAD.format(0)} bar.sync 0; <{WAIT}|>\n"
        "ld.shared.u32 r0, [base]; // here",
    ),
    "bulk load over what is still read": (
        "race",
        f"{MBARRIER.format(1)} {ZEROS} {PUBLISH} {EXPECT.format(512)}\n"
        f"ld.shared.u32 r1, [base]; <{PUBLISH}|> {LOAD.format(0)} // here",
    ),
    "bulk load over a read with no proxy fence": (
        "no fence.proxy.async orders this after a read",
        f"{MBARRIER.format(1)} {ZEROS} {PUBLISH} {EXPECT.format(512)}\n"
        f"ld.shared.u32 r1, [base]; <fence.proxy.async.shared::cta;|> bar.sync 0; {LOAD.format(0)} // here",
    ),
    "phase that a slow warp would miss": (
        "may miss a phase",
        f"{MBARRIER.format(1)} {ARRIVE} {WAIT} <bar.sync 0;|>\n {ARRIVE} // here",
    ),
    "bulk store with no proxy fence": (
        "no fence.proxy.async",
        f"{ZEROS} <fence.proxy.async.shared::cta;|> bar.sync 0;\n {STORE} // here\n {DRAIN}",
    ),
    "bulk store's source reused before its wait": (
        "race.*bulk store",
        f"{ZEROS} {PUBLISH} {STORE} <{DRAIN}|> bar.sync 0;\n st.shared.u32 [r0], 1; // here",
    ),
    "block that ends before its bulk store": (
        "ends before the wait",
        f"{ZEROS} {PUBLISH} {STORE} <{DRAIN}|> ret; // here",
    ),
    "cp.async read one group too early": (
        "no wait orders this after a cp.async",
        f"{OWN_WORD} {COPY.format(0)} {COPY.format(512)} cp.async.wait_group 1; bar.sync 0;\n"
        "ld.shared.u32 r1, [r0+<0|512>]; // here",
    ),
    "cp.async read by another lane with no barrier": (
        "race",
        f"{OWN_WORD} {COPY.format(0)} <|bar.sync 0;> cp.async.wait_group 0; <bar.sync 0;|> xor.b32 r0, r0, 4;\n"
        "ld.shared.u32 r1, [r0]; // here",
    ),
    "wgmma with no proxy fence": (
        "no fence.proxy.async",
        f"{ZEROS} <fence.proxy.async;|> bar.sync 0; {DESCRIPTOR} {FENCE}\n {WGMMA.format(1)} // here",
    ),
    "wgmma with no wgmma fence": ("no wgmma.fence", f"{TILE} <{FENCE}|>\n {WGMMA.format(1)} // here"),
    "accumulator of the later wgmma read": (
        "r21 is used before the wait",
        f"{TILE} {FENCE} {WGMMA.format(1)} {WGMMA.format(2)} {FINISH.format(1)} add.u32 r8, t, t;\n"
        "add.f32 r9, r<11|21>, r10; // here",
    ),
    "copy of an accumulator read": (
        "r9 is used before the wait",
        f"{TILE} {FENCE} {WGMMA.format(1)} mov.f32 r9, r10; <{FINISH.format(0)}|>\n add.f32 r8, r9, r9; // here",
    ),
    "accumulator overwritten in flight": (
        "r10 is used before the wait",
        f"{TILE} {FENCE} {WGMMA.format(1)} <{FINISH.format(0)}|>\n mov.b32 r10, 0; // here",
    ),
    "wgmma's input register overwritten in flight": (
        "r5 is written before the wait",
        f"{TILE} {FENCE} {WGMMA.format(1)} add.u32 r8, r5, 1; <{FINISH.format(0)}|>\n mov.b32 r5, 0; // here",
    ),
    "wgmma's tile overwritten in flight": (
        "race.*wgmma",
        f"{TILE} {FENCE} {WGMMA.format(1)} <{FINISH.format(0)}|> bar.sync 0;\n st.shared.u32 [r0], 1; // here",
    ),
    "wgmma that one warp skips": (
        "deadlock",
        f"{TILE} {FENCE} setp.eq.u32 p0, warp, <4|3>; @p0 ret;\n {WGMMA.format(1)} // here",
    ),
}


def variant(case, faulty):
    return re.sub(r"<([^<>]*)\|([^<>]*)>", r"\2" if faulty else r"\1", CASES[case][1])


def execute(body, seed, threads=128):
    device = InterpretedDevice(seed=seed, step_limit=2000)
    launch(device, body, device.upload(np.zeros(1024, np.uint8)), threads=threads)


@pytest.mark.parametrize("case", CASES)
def test_the_fault_is_reported_with_its_line_and_the_sound_kernel_is_not(case):
    faulty = variant(case, faulty=True)
    lines = [number for number, text in enumerate(binary(faulty, 1).ptx.splitlines(), 1) if "// here" in text]
    for seed in SEEDS:
        execute(variant(case, faulty=False), seed)
        with pytest.raises(Fault, match=CASES[case][0]) as caught:
            execute(faulty, seed)
        assert int(re.search(r"\(line (\d+): ", str(caught.value))[1]) in lines


@pytest.mark.parametrize("seed", range(12))
def test_a_consumer_that_frees_its_buffer_early_is_caught_whoever_runs_first(seed):
    free = "mbarrier.arrive.shared.b64 _, [base+32776];"
    body = f"""
        @first mbarrier.init.shared.b64 [base+32776], 128; {MBARRIER.format(1)} mov.u32 r0, 0;
        setp.ge.u32 p0, t, 128; @p0 bra consume; @!first ret;
        produce: not.b32 r1, r0; and.b32 r1, r1, 1; mbarrier.try_wait.parity.shared.b64 p1, [base+32776], r1;
        {EXPECT.format(512)} {LOAD.format(0)} add.u32 r0, r0, 1; setp.lt.u32 p1, r0, 3; @p1 bra produce; ret;
        consume: and.b32 r1, r0, 1; mbarrier.try_wait.parity.shared.b64 p1, [base+32768], r1;
        USE add.u32 r0, r0, 1; setp.lt.u32 p1, r0, 3; @p1 bra consume;
    """
    execute(body.replace("USE", f"ld.shared.u32 r2, [base]; fence.proxy.async; {free}"), seed, threads=256)
    with pytest.raises(Fault, match="race"):
        execute(body.replace("USE", f"{free} ld.shared.u32 r2, [base];"), seed, threads=256)


def test_an_unknown_instruction_is_named_even_if_it_would_never_run():
    with pytest.raises(NotImplementedError, match=r"line 11: sad\.u32"):
        execute("ret;\n sad.u32 r0, t, t, t;", seed=0)
