"""Each shape of script runs once. Every engine shares the code that sees to it."""

import pytest

PROBE = "import sys\ndef report(rank_given=0): print(rank_given, sys.argv[1:])"
GUARD = 'if __name__ == "__main__":\n    '
SHAPES = {
    "top level": (["my-train.v2.py"], "report()"),
    "main guard": (["test.py"], "def main(): report()\ndef _mp_fn(i): main()\n" + GUARD + "main()"),
    "uncalled main": (["größe dir/train.py"], "def main(): report()"),
    "uncalled _mp_fn": (["train.py"], "def _mp_fn(index): report(rank_given=index)"),
    "file:func": (["train.py:fit"], "def fit(): report()\n" + GUARD + "fit()"),
    "module:func": (["pkg.mod:fit"], "def fit(index): report(rank_given=index)"),
    "-m": (["-m", "pkg.mod"], "from . import sibling\n" + GUARD + "report()"),
    "relative imports": (["pkg/mod.py"], "from .sibling import NAME\nreport()"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_runs_once(project, shape):
    target, source = SHAPES[shape]
    for folder in (".", "größe dir"):
        project.write(f"{folder}/probe.py", PROBE)
    project.write("pkg/__init__.py")
    project.write("pkg/sibling.py", "NAME = 1")
    name = "pkg/mod.py" if "pkg" in target[-1] else target[-1].partition(":")[0]
    project.write(name, f"from probe import report\n{source}")
    assert project.run(*target, "--", "").stdout == "0 ['--', '']\n"
