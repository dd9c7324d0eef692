"""Programs and command lines written for the last release still work, and get the same bits."""

import argparse
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moempi
from moempi.cli._main import _parser
from scripts import released as script
from tests.release import bits, breaks, breaks_in_package, released

TOKENS, WIDTH, EXPERTS, K = 37, 150, 8, 3


def test_every_public_name_member_and_parameter_remains():
    assert breaks_in_package(released(), moempi) == []


def returning(*fields):
    def function() -> namedtuple("Result", fields): ...

    return function


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        (lambda a, *, b=1: 0, lambda a, c=2, *, d=3, b=1: 0, []),
        (lambda a, b: 0, lambda a: 0, ["f: b is gone"]),
        (lambda a, b=1: 0, lambda a, c=2, b=1: 0, ["f: b has moved"]),
        (lambda a: 0, lambda *, a: 0, ["f: a is now keyword-only"]),
        (lambda a=1: 0, lambda a=True: 0, ["f: a has another default"]),
        (lambda: 0, lambda a: 0, ["f: a is new and required"]),
        (returning("x"), returning("x", "y"), ["f() no longer unpacks as ('x',)"]),
        (type("C", (), {"size": property()}), type("C", (), {}), ["f.size is gone"]),
    ],
)
def test_the_comparison_sees_each_kind_of_break(old, new, found):
    assert breaks("f", old, new) == found


def command_lines(parser):
    """Each command alone, and with each of its flags and each of that flag's choices."""
    (commands,) = (it for it in parser._actions if isinstance(it, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield [name]
        for action in command._actions:
            if isinstance(action, argparse._HelpAction):
                continue
            values = [[str(it)] for it in action.choices or [a_value_for(action)]]
            for flag in action.option_strings or [None]:
                for value in [[]] if action.nargs == 0 else values:
                    yield [name, *([flag] if flag else []), *value]


def a_value_for(action):
    if action.dest == "rows":
        return action.help.removeprefix("any of ").replace(" ", "")
    return "2"


def test_every_command_line_still_parses_to_the_same_values():
    old, new = released(".cli._main")._parser(), _parser()
    lines = list(command_lines(old))
    assert ["run", "--dtype", "float16"] in lines
    for words in lines:
        before, after = vars(old.parse_args(words)), vars(new.parse_args(words))
        del before["execute"]
        assert {key: after.get(key) for key in before} == before, words
    assert old._option_string_actions.keys() <= new._option_string_actions.keys()


def routed(seed=0):
    """Tokens, their routing with some empty slots, and its weights."""
    rng = np.random.default_rng(seed)
    ids = rng.random((TOKENS, EXPERTS)).argsort(axis=1)[:, :K].astype(np.int32)
    ids[rng.random(ids.shape) < 0.1] = -1
    return rng.standard_normal((TOKENS, WIDTH), np.float32), ids, rng.random(ids.shape, np.float32)


def gate(package):
    return package.topk_gate(routed()[0][:, :EXPERTS], K)


def permute_and_unpermute(package):
    x, ids, weights = routed()
    rows = package.moe_permute(x, None, ids, weights, EXPERTS, padding_alignment=4)
    arguments = rows.tokens, rows.rowmap, ids, rows.probs, TOKENS, EXPERTS
    return rows, package.moe_unpermute(*arguments, using_weighted_combine=True)


def fp8(package):
    quantized = package.quantize_fp8(routed()[0])
    return quantized, package.dequantize_fp8(*quantized, np.float32)


def counting(package):
    ids = routed()[1]
    counts = package.number_count(ids, EXPERTS)
    return counts, package.assign_pos(ids, counts.cumsum()), package.balance_experts(counts, 4)


def pruning(package):
    _, ids, weights = routed()
    quota = package.limit_by_capacity(np.arange(EXPERTS) * 2, np.full(EXPERTS // 2, 12), 2)
    return (
        quota,
        package.prune_gate_by_capacity(ids, quota, EXPERTS // 2, 2),
        package.random_routing(ids[:, :2], weights[:, :2], weights[:, 2]),
    )


@pytest.mark.parametrize("operators", [gate, permute_and_unpermute, fp8, counting, pruning])
def test_operators_give_the_released_bits(operators):
    assert bits(operators(moempi)) == bits(operators(released()))


def round_trip(package):
    with package.Group(timeout=300, abort_on_error=False) as group:
        x, ids, weights = routed(group.rank)
        ep = package.ExpertParallel(EXPERTS, group, alignment=4)
        batch = ep.dispatch(x, ids, weights)
        y = batch.x * np.float32(0.3)
        out = ep.combine(y, batch.handle)
        grad_y, grad_weights = ep.combine_backward(x, y, batch.handle)
        grads = ep.dispatch_backward(grad_y, batch.handle, grad_weights=batch.weights)
        layout = batch.counts, batch.offsets, batch.device_offsets, batch.topk_idx
        return batch.x, batch.weights, layout, out, grad_y, grad_weights, grads, ep.load()


@pytest.mark.mpi
def test_a_layer_gives_the_released_bits_forwards_and_backwards():
    assert bits(round_trip(released())) == bits(round_trip(moempi))


def test_the_released_package_uses_nothing_of_the_working_tree():
    released(".cli._main")
    modules = [it for name, it in sys.modules.items() if name.startswith(script.NAME)]
    assert len(modules) > 50
    for module in modules:
        for value in vars(module).values():
            home = value.__name__ if type(value) is type(sys) else type(value).__module__
            for name in (home, getattr(value, "__module__", None)):
                assert str(name).partition(".")[0] != "moempi", (module, value)


def test_extracting_from_several_threads_at_once_leaves_one_whole_copy(tmp_path):
    released()
    with ThreadPoolExecutor(4) as pool:
        try:
            (package,) = set(pool.map(script.extract, [tmp_path] * 4))
        except LookupError as error:  # The cache can outlive the history.
            pytest.skip(str(error))
    assert list(package.parent.iterdir()) == [package]
    assert (package / "data/granite_layer12.npz").is_file()
    assert f'resources.files("{script.NAME}")' in (package / "cli/_routing.py").read_text()


def test_a_missing_commit_or_git_is_a_lookup_error(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "COMMIT", "0" * 40)
    with pytest.raises(LookupError, match="git"):
        script.extract(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LookupError, match="needs git"):
        script.extract(tmp_path)
    assert list(tmp_path.iterdir()) == []
