"""What a CUDA tensor's call asks of the driver. CPU tensors and a stand-in driver play the parts."""

import ml_dtypes
import numpy as np
import pytest

from tests.integrations.places import torch
from tests.runtime.test_driver import stand_in  # noqa: F401

# isort: split
from torch.nn.attention.flex_attention import create_block_mask

from fa_numba.frontend import plans, precompile
from fa_numba.frontend.binding import arguments_of, bind
from fa_numba.integrations.torch import attention, exchange, flex_attention, scaled_dot_product_attention
from fa_numba.runtime.device import DEVICE_OF
from fa_numba.runtime.executable import Executable
from fa_numba.runtime.tensor import Tensor
from fa_numba.tracing.dependence import inputs_of


@pytest.fixture
def device(stand_in, monkeypatch):  # noqa: F811
    monkeypatch.setattr(exchange, "_current_stream", lambda index: 70 + index)
    monkeypatch.setattr(exchange, "_empty_here", None)
    device = exchange.TorchDevice(1)
    assert device._place == torch.device("cuda:1")
    device._place = torch.device("cpu")
    return device


@pytest.fixture
def runs(device, monkeypatch):
    """Sends CPU tensors the way of CUDA's. Notes each program that would run, and its addresses by name."""
    seen = []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setitem(exchange._devices, -1, device)

    def launch(own, inputs, values, stream):
        seen.append(((own, inputs), dict(zip(own.names, values, strict=False))))

    monkeypatch.setattr(Executable, "launch", launch)
    monkeypatch.setattr(precompile, "fetch_all", lambda *_: None)
    yield seen
    exchange._latest_call.cache_clear()  # which holds the stand-in device


def halves(shape=(2, 8, 4, 64)):
    return [torch.zeros(shape, dtype=torch.float16, requires_grad=True) for _ in "qkv"]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_repeated_call_gets_its_own_addresses_and_results_that_lie_as_q_does(runs, is_transposed):
    def step():
        q, k, v = [tensor.transpose(1, 2) if is_transposed else tensor for tensor in halves()]
        bias = torch.zeros(q.shape[2], requires_grad=True)
        out = scaled_dot_product_attention(q, k, v, bias)
        dout = torch.ones_like(out)
        dq, dk, dv, dbias = torch.autograd.grad(out, (q, k, v, bias), dout)
        tensors = dict(q=q, k=k, v=v, bias=bias, out=out, dout=dout, dq=dq, dk=dk, dv=dv, dbias=dbias)
        (forward, written), (backward, read) = runs[-2:]
        assert read == {name: tensor.data_ptr() for name, tensor in tensors.items()} | {"lse": written["lse"]}
        assert written.items() <= read.items() and out.stride() == dq.stride() == q.stride()
        return forward, backward, [(x.shape, x.stride(), x.dtype, x._is_view()) for x in tensors.values()]

    first = step()
    assert step() == first and not first[2][4][3]  # autograd would treat a view as the output differently


def test_a_call_that_differs_is_planned_anew(runs):
    q, k, v = halves()
    shifted = torch.zeros(k.numel() + 1, dtype=k.dtype)[1:].view(k.shape)
    attention(q, k, v, causal=True)
    for other in (shifted, k.transpose(1, 2).contiguous().transpose(1, 2)):
        attention(q, other, v, causal=True)
    attention(q[:, :4], k, v, causal=True)
    attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=True)
    attention(q, k, v, causal=False)
    attention(q, k, v, causal=True, window=[3, 0])
    assert len({executable for executable, _ in runs}) == 7
    with pytest.raises(TypeError, match="causal must be True or False"):
        attention(q, k, v, causal=1)


def test_a_repeated_call_is_still_checked(runs, monkeypatch):
    (q, k, v), lengths = halves(), torch.tensor([3, 9], dtype=torch.int32)
    attention(q, k, v, seqlens_k=lengths)
    monkeypatch.setenv("FA_NUMBA_CHECK", "1")
    with pytest.raises(ValueError, match=r"seqlens_k\[1\] is 9"):
        attention(q, k, v, seqlens_k=lengths)
    attention(q, k, v)
    v.untyped_storage().resize_(0)  # as FSDP frees a parameter
    with pytest.raises(ValueError, match="no memory of its own"):
        attention(q, k, v)


def test_a_lazily_negated_tensor_is_not_read_in_place(runs):
    q, k, v = halves()
    for value in (v, torch._neg_view(v), torch._neg_view(v)):
        attention(q, k, value)
    assert [addresses["v"] == v.data_ptr() for _, addresses in runs] == [True, False, False]


def test_a_change_after_many_equal_calls_is_seen(runs):
    q, k, v = halves()
    shifted = torch.zeros(v.numel() + 1, dtype=v.dtype)[1:].view(v.shape).requires_grad_()
    transposed = v.transpose(1, 2).contiguous().transpose(1, 2)
    for other, options in [(each, {}) for each in (shifted, transposed, v[..., :32])] + [(v, {"scale": 2.0})]:
        attention(q, k, other, **{"scale": 1.0} | options)
        for fresh in (v.clone() for _ in range(3)):
            attention(q, k, fresh, scale=1.0)
            assert runs[-1][1]["v"] == fresh.data_ptr()
        attention(q, k, other, **{"scale": 1.0} | options)
        assert runs[-1][0] == runs[-5][0] != runs[-2][0]
    with pytest.raises(TypeError, match="scale must be"):
        attention(q, k, v, scale=True)
    attention(q, k, torch._neg_view(v), scale=1.0)
    assert runs[-1][1]["v"] != v.data_ptr()
    for _ in range(3):
        attention(q, k, v)
    v.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        attention(q, k, v)


@pytest.mark.parametrize(("batch", "heads", "inputs"), [(None, None, "pj"), (2, None, "bpj"), (None, 8, "hpj")])
def test_a_block_mask_costs_one_launch_and_reads_only_the_axes_that_it_has(runs, monkeypatch, batch, heads, inputs):
    with monkeypatch.context() as on_cpu:
        on_cpu.setattr(torch.Tensor, "is_cuda", False)
        mask = create_block_mask(lambda b, h, p, j: p >= j, batch, heads, 256, 256, "cpu")
    kinds, plan_for = [], plans.plan_for
    monkeypatch.setattr(plans, "plan_for", lambda *call: kinds.append(call[1].kind) or plan_for(*call))
    with torch.no_grad():
        flex_attention(*halves((2, 8, 256, 64)), block_mask=mask)
    ((first, _), grids), (_, read) = runs
    assert len(first.program.launches) == 1 and grids["full_kv_indices"] == mask.full_kv_indices.data_ptr()
    assert (read["block_mask"], read["mod_args['_full_blocks']"]) == (grids["live"], grids["full"])
    assert inputs_of(next(entry[1] for entry in kinds[1] if entry[0] == "mask_mod")) == set(inputs)


def test_a_view_reaches_the_planners_with_strides_in_bytes(runs, device):
    whole = torch.zeros(4, 6, 8, dtype=torch.bfloat16)
    call = bind({"q": whole[1:, ::2, 3:].transpose(0, 1)}, {}, exchange.describe)
    assert call.values == [whole.data_ptr() + 2 * (48 + 3)]
    assert arguments_of(call.kind, call.numbers, device) == {
        "q": Tensor("q", np.dtype(ml_dtypes.bfloat16), (3, 3, 5), (32, 96, 2), 6)
    }


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.uint64, ml_dtypes.bfloat16, np.float32])
def test_arrays_go_there_and_back(device, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)[::-1].T
    np.testing.assert_array_equal(device.download(device.upload(array)), array, strict=True)
    tensor, address = device.empty((3, 2), array.dtype, (1, 3))
    assert (tensor.data_ptr(), tensor.stride(), exchange.as_array("x", tensor).dtype) == (address, (1, 3), array.dtype)


def test_a_device_takes_the_stream_of_its_own_gpu(device):
    assert device.current_stream() == 71


def test_the_core_still_treats_plain_tensors_as_foreign_arrays():
    assert torch.Tensor not in DEVICE_OF


@pytest.mark.parametrize("option", ["key_indices", "mod_grads"])
def test_pytorchs_deterministic_mode_raises_or_only_warns(runs, request, option):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    slopes = torch.ones(4, requires_grad=True)
    options = {
        "key_indices": {"key_indices": torch.zeros(2, 4, 8, 3, dtype=torch.int32)},
        "mod_grads": {"score_mod": lambda score, b, h, p, j: score * slopes[h]},
    }[option]

    def backward_program(**options):
        attention(*halves(), **options).sum().backward()
        return runs[-1][0][0]

    unordered, ordered = backward_program(**options), backward_program(deterministic=True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert backward_program() is ordered
    with pytest.warns(UserWarning, match=f"may differ between runs.*{option}"):
        assert backward_program(**options) is unordered
    with pytest.raises(ValueError, match=option):
        backward_program(**options, deterministic=True)
    torch.use_deterministic_algorithms(True)
    with pytest.raises(ValueError, match=option):
        backward_program(**options)
