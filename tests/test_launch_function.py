"""`tpulaunch.launch`, from a plain script."""

import ast
import sys

import pytest

import tpulaunch
from rig import needs
from rig.project import fake_host
from tpulaunch.notebook import needs as cell_needs


def python(project, source, on=(), status=0):
    return project.finish(
        project.spawn([*on, sys.executable, project.write("go.py", source)]), status
    )


@pytest.mark.parametrize(
    ("cell", "certain", "possible"),
    [
        ("a = b; c = a", ["b"], []),
        ("a = a.to(b)", ["a", "b"], []),
        ("a += 1", ["a"], []),
        ("for a in b: c = a\nc", ["b"], []),
        ("if b: a = 1\na", ["b"], ["a"]),
        ("def f(x): return x + a\nf(1)", ["a"], []),
        ("def f(): return a\na = 1", [], ["a"]),
        ("[x + a for x in b]", ["a", "b"], []),
        ("class C(b):\n    x = 1\n    y = x", ["__name__", "b"], []),
    ],
)
def test_which_variables_a_cell_needs(cell, certain, possible):
    found = cell_needs.of_cell(ast.parse(cell), compile(cell, "cell", "exec"))
    assert (sorted(found[0]), found[1]) == (certain, possible)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (["train.py"], {}, "takes a function"),
        ([print, (), 8], {}, "counts the processes itself"),
        ([print], {"num_processes": 8}, "counts the chips itself"),
        ([print], {"simulat": "v5e-8"}, "Did you mean simulate?"),
        ([print, [(n for n in ())]], {}, r"Cannot send `args\[0\]`"),
    ],
)
def test_mistakes(args, options, message):
    with pytest.raises(tpulaunch.LaunchError, match=message):
        tpulaunch.launch(*args, **options)


def test_closures_results_and_errors_with_no_main_guard(project):
    source = """
    import dataclasses, pickle, tpulaunch
    @dataclasses.dataclass
    class Score:
        value: int
    def make(offset):
        return lambda x, scale: Score(scale // x + offset)
    assert tpulaunch.launch(make(1), (2,), {"scale": 8}) == [Score(5)]
    try:
        tpulaunch.launch(make(1), (0, 8), quiet=True)
    except tpulaunch.RankError as error:
        error = pickle.loads(pickle.dumps(error))
        print(error.rank, error.status, error.traceback)
    """
    printed = python(project, source).stdout
    assert printed.startswith("0 1 Traceback") and "scale // x" in printed


@needs.jax
def test_jax_results_come_back_without_starting_jax_in_the_caller(project):
    source = """
    import jax, tpulaunch
    add_up = lambda: jax.numpy.arange(jax.device_count()).sum()
    (total,) = tpulaunch.launch(add_up, simulate="v5e-8")
    print(total, type(total).__module__, bool(jax._src.xla_bridge._backends))
    """
    assert python(project, source).stdout == "28 numpy False\n"


@pytest.mark.launch
@needs.torch_xla
def test_replicas_are_equal_even_if_the_caller_never_imported_torch(project):
    code = """
import tpulaunch
def train():
    import torch
    from accelerate import Accelerator
    accelerator = Accelerator()
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    return accelerator.process_index, model.weight.sum().item()
ranks, sums = zip(*tpulaunch.launch(train))
print(ranks, len(set(sums)))"""
    command = [*fake_host("v5litepod-4"), sys.executable, "-c", code]
    assert project.finish(project.spawn(command)).stdout.endswith("(0, 1, 2, 3) 1\n")


@needs.linux
@needs.package("accelerate")
def test_a_large_value_is_written_once(project):
    source = """
    import re, tpulaunch
    written = lambda: int(re.search(r"wchar: (\\d+)", open("/proc/thread-self/io").read())[1])
    data, before = bytes(100_000_000), written()
    assert tpulaunch.launch(len, (data,), simulate="v5e-4", engine="accelerate") == [len(data)] * 4
    print(round((written() - before) / len(data)))
    """
    assert python(project, source).stdout == "1\n"
