"""Control flow, atomics, and what a warp's lanes do together."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.interpreter.harness import load_rows, registers, run, store_rows

THREAD = np.arange(64)
LANE = THREAD % 32


def each_thread(body, seed=0):
    """What each of 64 threads leaves in r0."""
    return run(body + store_rows(0, 0, 1), np.zeros(64, np.uint32), threads=64, seed=seed)[0]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.bfly.b32 r0, t, 5, 31, -1;", THREAD ^ 5),
        ("shfl.sync.idx.b32 r0, t, 3, 31, -1;", THREAD - LANE + 3),
        ("shfl.sync.idx.b32 r0, t, 3, 0x181F, -1;", THREAD // 8 * 8 + 3),
        ("shfl.sync.up.b32 r0, t, 2, 0, -1;", np.where(LANE < 2, THREAD, THREAD - 2)),
        ("shfl.sync.down.b32 r0|p0, t, 2, 31, -1; @!p0 mov.u32 r0, 99;", np.where(LANE < 30, THREAD + 2, 99)),
        ("setp.lt.u32 p0, t, 35; vote.sync.ballot.b32 r0, p0, -1;", np.where(THREAD < 32, 2**32 - 1, 7)),
        ("setp.lt.u32 p0, t, 35; vote.sync.all.pred p1, p0, -1; selp.u32 r0, 1, 0, p1;", THREAD < 32),
        ("setp.lt.u32 p0, t, 35; vote.sync.any.pred p1, !p0, -1; selp.u32 r0, 1, 0, p1;", THREAD >= 32),
        ("elect.sync _|p0, -1; selp.u32 r0, 1, 0, p0;", LANE == 0),
        ("redux.sync.max.u32 r0, t, -1;", THREAD | 31),
        ("setp.lt.u32 p0, t, 35; bar.red.popc.u32 r0, 0, p0;", np.full(64, 35)),
    ],
)
def test_exchanges(body, expected):
    assert_array_equal(each_thread(body), expected)


@pytest.mark.parametrize("seed", range(4))
def test_lanes_that_loop_unequally_meet_again(seed):
    body = """
        mov.u32 r0, 0; add.u32 r1, t, 1;
        loop: setp.eq.u32 p0, r1, 1; @p0 bra done;
        add.u32 r0, r0, 1; and.b32 r2, r1, 1; setp.eq.u32 p1, r2, 1; @p1 bra odd;
        shr.u32 r1, r1, 1; bra loop;
        done: shfl.sync.bfly.b32 r0, r0, 1, 31, -1; bra end;
        odd: mad.lo.u32 r1, r1, 3, 1; bra loop;
        end:
    """

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    assert each_thread(body, seed).tolist() == [steps((thread ^ 1) + 1) for thread in range(64)]


@pytest.mark.parametrize("seed", range(20))
def test_batching_keeps_the_meaning_of_a_random_program(seed):
    """Few registers and few addresses make for every kind of dependence. Only some lanes run it."""
    rng, names = random.Random(seed), ["r0", "r1", "r2", "r3", "x", "y"]
    start = np.random.default_rng(seed).integers(0, 2**32, (4, 64), np.uint32)
    values, slots = dict(zip(names, [*start, *start[:2]], strict=True)), start.copy()
    functions = {"add.u32": np.add, "xor.b32": np.bitwise_xor, "mul.lo.u32": np.multiply}
    lines = ["mov.b32 x, r0; mov.b32 y, r1; mad.wide.u32 d0, t, 4, a1; setp.lt.u32 p1, lane, 9;"]
    for _ in range(60):
        (target, a, b), slot, choice = rng.choices(names, k=3), rng.randrange(4), rng.random()
        if choice < 0.15:
            lines.append(f"ld.global.b32 {target}, [d0+{256 * slot}];")
            values[target] = slots[slot].copy()
        elif choice < 0.3:
            lines.append(f"st.global.b32 [d0+{256 * slot}], {a};")
            slots[slot] = values[a]
        else:
            name, guarded = rng.choice([*functions]), choice > 0.9
            lines.append(f"{'@p1' * guarded} {name} {target}, {a}, {b};")
            values[target] = np.where(guarded & (LANE >= 9), values[target], functions[name](values[a], values[b]))
    skip = "rem.u32 r9, t, 3; setp.eq.u32 p0, r9, 0; @p0 bra skipped;"
    body = f"{load_rows(0, 0, 4, 64)} {skip} {{ .reg .b32 x, y; {' '.join(lines)} }} skipped: {store_rows(0, 0, 4, 64)}"
    results = run(body, start, start, threads=64)
    assert_array_equal(results, np.where(THREAD % 3, [[values[name] for name in names[:4]], slots], start))


def test_atomics_hand_out_tickets_in_an_order_that_the_seed_decides():
    body = "atom.global.add.u32 r0, [a1], 1; mov.u32 r1, %ctaid.x; mad.wide.u32 a0, r1, 128, a0;" + store_rows(0, 0, 1)
    orders = [run(body, np.zeros(96, np.uint32), np.uint32([0]), blocks=3, seed=seed)[0].tolist() for seed in (0, 0, 1)]
    assert sorted(orders[0]) == [*range(96)]
    assert orders[0] == orders[1] != orders[2]


def test_warps_take_turns_in_an_order_that_the_seed_decides():
    body = "setp.eq.u32 p0, lane, 0; @p0 st.global.u32 [a0], warp;"
    assert {run(body, np.uint32([9]), threads=64, seed=seed)[0][0] for seed in range(60)} == {0, 1}


def test_reductions_keep_every_lanes_share():
    body = """
        cvt.rn.f32.u32 r0, t; red.global.add.v2.f32 [a0], {r0, 0f3F800000};
        @first st.shared.u32 [base], 0; bar.sync 0; red.shared.max.u32 [base], t; bar.sync 0;
        ld.shared.u32 r1, [base]; st.global.u32 [a1], r1;
    """
    sums, largest = run(body, np.float32([0, 0.5]), np.uint32([0]), threads=64)
    assert (sums.tolist(), largest.tolist()) == ([THREAD.sum(), 64.5], [63])


def test_a_generic_address_finds_its_space():
    body = """
        .local .align 4 .b8 depot[4];
        cvta.local.u64 d0, depot; cvt.u64.u32 d1, base; cvta.shared.u64 d1, d1;
        mad.wide.u32 d1, t, 4, d1; mad.wide.u32 d2, t, 4, a0;
        rem.u32 r1, t, 3; setp.eq.u32 p0, r1, 0; setp.eq.u32 p1, r1, 1;
        selp.b64 d3, d1, d2, p1; selp.b64 d3, d0, d3, p0;
        st.u32 [d3], t; ld.u32 r2, [d3];
        @p0 ld.local.u32 r0, [depot]; mad.lo.u32 r3, t, 4, base; @p1 ld.shared.u32 r0, [r3];
        setp.eq.u32 p2, r1, 2; @p2 ld.global.u32 r0, [d2]; add.u32 r0, r0, r2;
    """
    assert_array_equal(each_thread(body), 2 * THREAD)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transpose", ["", ".trans"])
def test_matrix_loads_and_stores(count, transpose):
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    seen = matrices.swapaxes(1, 2) if transpose else matrices
    fragments = [[seen[i, lane // 4, 2 * (lane % 4) :][:2] for lane in range(32)] for i in range(count)]
    form = f"sync.aligned.m8n8.x{count}{transpose}.shared.b16"
    body = f"""
        mad.wide.u32 d0, t, 16, a0; mad.lo.u32 r9, t, 16, base;
        ld.global.v4.b32 {registers(0, 4)}, [d0]; st.shared.v4.b32 [r9], {registers(0, 4)};
        st.shared.v4.b32 [r9+512], {{0, 0, 0, 0}}; bar.warp.sync -1;
        ldmatrix.{form} {registers(4, count)}, [r9]; {store_rows(1, 4, count)}
        stmatrix.{form} [r9+512], {registers(4, count)}; bar.warp.sync -1;
        ld.shared.v4.b32 {registers(0, 4)}, [r9+512]; st.global.v4.b32 [d0], {registers(0, 4)};
    """
    stored, loaded = run(body, matrices, np.zeros((count, 32, 2), np.uint16))
    assert_array_equal(loaded, fragments)
    assert_array_equal(stored, matrices * (np.arange(4) < count)[:, None, None])


def test_movmatrix_transposes():
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    body = load_rows(0, 0, 1) + "movmatrix.sync.aligned.m8n8.trans.b16 r0, r0;" + store_rows(0, 0, 1)
    assert_array_equal(run(body, matrix)[0], matrix.T)
