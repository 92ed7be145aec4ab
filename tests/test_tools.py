"""The tools that guard changes to the kernels must reach all of them."""

import ast
import pkgutil
import shlex
import sys

import pytest

from fa_numba.runtime.numba_compat import compiling_for
from tools import digest, mutate
from tools.digest_calls import CALLS, drawn_calls

pytestmark = pytest.mark.quick


def builders_in(path):
    """The functions that make a kernel, or a part of one such as a main loop."""
    for function in ast.parse(path.read_text()).body:
        if isinstance(function, ast.FunctionDef) and not function.decorator_list:
            has_code = any(isinstance(node, ast.FunctionDef) and node.decorator_list for node in ast.walk(function))
            if has_code or (function.returns and ast.unparse(function.returns) == "Kernel"):
                yield str(path), function.name


def test_the_digest_reaches_every_builder():
    programs = [program for call in CALLS.values() for program in digest.programs_of(call)]
    specs = {(launch.spec, program.card.capability) for program in programs for launch in program.launches}
    reached = set()
    for spec, capability in specs:
        builder = pkgutil.resolve_name(spec.builder)
        with compiling_for(capability):  # a builder only defines functions, which Numba would compile later
            sys.setprofile(lambda frame, *_: reached.add((frame.f_code.co_filename, frame.f_code.co_name)))
            try:
                builder(*spec.settings)
            finally:
                sys.setprofile(None)
    paths = [path for path in mutate.kernel_files() if "backends" in path.parts and path.parent.name != "cpu"]
    builders = {builder for path in paths for builder in builders_in(path)}
    assert len(builders) > 30 and builders - reached == set()


def test_the_digest_of_plans_repeats_and_sees_another_card():
    calls = drawn_calls(40)
    before, again = ({name: digest.planned_launches(call) for name, call in calls.items()} for _ in range(2))
    assert not [*digest.differences(before, again)]
    smaller = {name: call._replace(card=call.card._replace(multiprocessors=7)) for name, call in calls.items()}
    after = {name: digest.planned_launches(call) for name, call in smaller.items()}
    assert any("grid" in line for line in digest.differences(before, after))


def test_every_folder_of_kernels_has_mutants_and_tests():
    paths = [path for path in mutate.kernel_files() if any(mutate.mutants_of(path))]
    assert {mutate.tests_of(path) for path in paths} == {*mutate.TESTS.values()}
    words = {word for tests in mutate.TESTS.values() for word in shlex.split(tests)}
    assert [word for word in words if word.startswith("tests/") and not (mutate.ROOT / word).exists()] == []
