"""Under `torch.compile`, each of PyTorch's forms has the graph that it has eagerly, and no value is ever stale."""

import numpy as np
import pytest

from tests.integrations.places import compiled, torch

# isort: split
from fa_numba.integrations.torch import attention
from fa_numba.integrations.torch.mods import add_mods
from fa_numba.tracing.forms import FORMS
from tests.variants.calls import function_of, libraries_of, random_calls
from tests.variants.test_forms import OnTorch, library_result

KEYS = [key for key in FORMS if "torch" in libraries_of(key)]
GROUP = 12
Q, V = torch.zeros(4, 8), torch.arange(4.0)[:, None].repeat(1, 8)


def graph_text(function, mod_args):
    add_mods({"q": Q}, settings := {}, {"score_mod": function, "mod_args": mod_args})
    return getattr(settings["score_mod"], "text", settings["score_mod"])


def accepted_call(key, prefix):
    """The fullest that PyTorch and the tracer both take. Dynamo has no NumPy scalars."""
    for call in sorted(random_calls(key, "torch", 30, prefix), key=lambda call: -len(call.given)):
        if "np." not in f"{call.source} {call.numbers}" and library_result(call, side := OnTorch(call)):
            try:
                graph_text(function_of(f"{call.source} * 1.0", side.arguments, side.namespace), side.arguments)
            except TypeError:
                continue
            return call.source, side.arguments
    raise AssertionError(f"no call of {key} is accepted")


@pytest.mark.parametrize("first", range(0, len(KEYS), GROUP), ids=KEYS[::GROUP])
def test_dynamo_records_each_form_as_the_tracer_does(first):
    keys = [key for key in KEYS[first : first + GROUP] if key != "x.__abs__"]  # which Dynamo hides; see test_torch_mods
    calls = [accepted_call(key, f"f{number}") for number, key in enumerate(keys)]
    arguments = {name: value for _, own in calls for name, value in own.items()}
    source = "".join(f"{own}; score = score + result; " for own, _ in calls) + "result = score * gain"
    # A global number makes Dynamo step through the function.
    function = function_of(source, arguments, {"torch": torch, "F": torch.nn.functional, "gain": 2})
    assert compiled(lambda: (Q + 1, graph_text(function, arguments)), "eager")()[1] == graph_text(function, arguments)


def means(function, **options):
    """With equal scores, each row's mean key."""
    return attention(Q, Q, V, score_mod=function, **options)[:, 0]


def assert_means(found, expected):
    np.testing.assert_allclose(found, np.broadcast_to(expected, 4), atol=1e-6)


@pytest.mark.parametrize("prepare", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_an_update_in_place_reaches_every_name_of_a_value(prepare):
    w = torch.tensor([0, 0, 0, 20.0])

    def function(score, b, h, p, j):
        x = score * 1
        same, copy = x.float(), x.clone()
        same.add_(w[j])
        copy -= 2 * w[j]
        return x

    assert_means(prepare(lambda: means(function))(), 3)


@pytest.mark.parametrize("prepare", [lambda function: function, torch.compile], ids=["eager", "compiled"])
def test_a_tensor_that_changes_after_its_use_is_refused(prepare):
    def function(score, b, h, p, j):
        step = torch.ones(())
        score = score + step * j
        step += 1
        return score - step * j

    torch.compiler.reset()
    with pytest.raises(TypeError, match="changes a tensor in place"):
        prepare(lambda: means(function))()


def rising(j):
    return 20 * j


def through_a_helper(score, b, h, p, j):
    return score + indirectly(np.abs(j))


def indirectly(j):
    return rising(j)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("change", ["name", "code"])
def test_a_rebound_helper_is_seen(monkeypatch, is_nested, change):
    def falling(j):
        return -20 * j

    fast = compiled(lambda: means((lambda s, b, h, p, j: s + rising(np.abs(j))) if is_nested else through_a_helper))
    assert_means(fast(), 3)
    if change == "name":
        monkeypatch.setitem(globals(), "rising", falling)
    else:
        monkeypatch.setattr(rising, "__code__", falling.__code__)
    assert_means(fast(), 0)


def test_a_number_that_a_function_imports_is_seen(monkeypatch):
    def function(score, b, h, p, j):
        import string

        return score + string.gain * j

    torch.compiler.reset()
    fast = torch.compile(lambda: means(function), backend="aot_eager")
    for gain, mean in ((20, 3), (-20, 0)):
        monkeypatch.setattr("string.gain", gain, raising=False)
        assert_means(fast(), mean)


def shared_tag(score, b, h, p, j, tags):
    return np.where((tags[p] == tags[j]).any(-1), score, torch.finfo(score.dtype).min)


def test_a_new_length_of_a_short_axis_is_seen():
    fast = compiled(lambda tags: means(shared_tag, mod_args={"tags": tags}))
    tags = torch.tensor([[0, 4, 8, 1], [1, 5, 8, 1], [2, 6, 9, 1], [3, 7, 9, 1]])
    for length, expected in ((2, [0, 1, 2, 3]), (3, [0.5, 0.5, 2.5, 2.5]), (4, 1.5)):
        assert_means(fast(tags[:, :length].clone()), expected)
