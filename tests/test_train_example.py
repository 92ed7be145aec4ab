"""examples/train.py."""

from pathlib import Path

import numpy as np
import pytest
import typer

from examples import train


def test_the_loss_falls(capsys):
    train.main(steps=25)
    first, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    _, counts = np.unique([*Path(train.__file__).read_text("utf-8")], return_counts=True)
    shares = counts / counts.sum()
    assert last < -(shares * np.log(shares)).sum() < first  # which a model that ignores its input cannot pass


def test_each_gradient_agrees_with_central_differences():
    rng, characters, step = np.random.default_rng(0), 7, 1e-6
    weights = train.initial_weights(characters, rng)
    text = np.eye(characters)[rng.integers(characters, size=(2, train.CONTEXT + 1))]
    _, gradients = train.loss_and_gradients(weights, text)
    for name, weight in weights.items():
        direction = rng.standard_normal(weight.shape)
        above, below = (train.loss_and_gradients(weights | {name: weight + h * direction}, text) for h in (step, -step))
        assert (above[0] - below[0]) / (2 * step) == pytest.approx((gradients[name] * direction).sum(), rel=1e-5), name


def test_a_text_shorter_than_the_context_is_refused(tmp_path):
    (path := tmp_path / "short.txt").write_text("a" * train.CONTEXT)
    with pytest.raises(typer.BadParameter, match="needs more than"):
        train.main(path)


@pytest.mark.gpu
def test_cupy_follows_numpy():
    import cupy

    text = Path(train.__file__).read_text("utf-8")
    assert [*train.train(text, 5, cupy)] == pytest.approx([*train.train(text, 5)], rel=1e-2)
