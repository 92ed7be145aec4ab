"""Where the integrations' tests put their tensors, and how they judge them."""

import numpy as np
import pytest

from fa_numba import BlockMask

torch = pytest.importorskip("torch")

from fa_numba.integrations.torch.exchange import as_array, as_tensor  # noqa: E402


def on_gpu(value, **keywords):
    needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
    return pytest.param(value, marks=[pytest.mark.gpu, needs_cuda], **keywords)


everywhere = pytest.mark.parametrize("place", ["cpu", on_gpu("cuda")])
gpu_only = pytest.mark.parametrize("place", [on_gpu("cuda")])


def compiled(function, backend="aot_eager", **keywords):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def put(value, place):
    if isinstance(value, BlockMask):
        return BlockMask(put(value.blocks, place), value.block_size)
    return as_tensor(value.copy()).to(place) if isinstance(value, np.ndarray) else value


def get(tensor):
    return as_array("result", tensor.cpu())


def randn(place, *shapes, grad=False):
    """Tensors in float32 on the CPU, and on a GPU in float16, whose kernels the other tests have compiled."""
    generator, dtype = torch.Generator().manual_seed(0), torch.float32 if place == "cpu" else torch.float16
    return [torch.randn(shape, generator=generator).to(place, dtype).requires_grad_(grad) for shape in shapes]


def assert_close(results, expected):
    """To within four roundings in norm, of each result's dtype. For float32, sums in any order need forty."""
    for number, (result, exact) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == exact.shape
        roundings = 40 if result.dtype == torch.float32 else 4
        error, size = (result.double().cpu() - exact.double().cpu()).norm(), exact.double().norm().cpu()
        assert error <= roundings * torch.finfo(result.dtype).eps / 2 * size, f"result {number}: {error / size:.2g}"


def with_gradients(function, *inputs):
    """The output, and each input's gradient under a fixed random `dout`."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).half().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout)]
