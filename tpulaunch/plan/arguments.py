"""Spot script arguments that fail or misbehave on a TPU, and know their right spelling."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpulaunch.host.packages import release
from tpulaunch.host.variables import is_true
from tpulaunch.plan.engine import TRAINER
from tpulaunch.plan.model import Notice
from tpulaunch.script import Script

_FP32_KEPT = (
    "TPUs do not train in fp16. Without it the job keeps fp32 weights. --bf16 is not put in its "
    "place, because on a TPU accelerate would make the weights themselves bf16"
)
_NO_FUSED = "the fused optimizer refuses XLA tensors"
_NO_INDUCTOR = "torch.compile's default backend cannot compile for XLA devices"
_BOOLEANS = ("true", "false", "yes", "no", "t", "f", "y", "n", "1", "0")


@dataclass(frozen=True)
class Problem:
    rule: str  # Its id in the troubleshooting rules.
    subject: str
    cause: str
    drop: tuple[int, ...] = ()  # Positions in the arguments.
    add: tuple[str, ...] = ()
    by_hand: str = ""  # The fix, where it is not a change of arguments.
    unfuse: bool = False  # --fix-args has the worker change the optimizer.

    @property
    def fix(self) -> str:
        if self.by_hand:
            return self.by_hand
        if not self.add:
            return "Drop it"
        return f"{'Use' if self.drop else 'Add'} {shlex.join(self.add)}"

    @property
    def fixable(self) -> bool:
        return self.unfuse or not self.by_hand


@dataclass(frozen=True)
class _Flag:
    spelling: str
    value: str | None
    positions: tuple[int, ...]

    @property
    def on(self) -> bool:
        return self.value is None or is_true(self.value)


def _find(args: Sequence[str], name: str, switch: bool = False) -> _Flag | None:
    """The last `--name`, with the positions of every occurrence."""
    found, positions = None, []
    for index, arg in enumerate(args):
        if arg == "--":
            break
        spelling, equals, value = arg.partition("=")
        if not spelling.startswith("--") or spelling[2:].replace("-", "_") != name:
            continue
        positions.append(index)
        following = args[index + 1] if index + 1 < len(args) else "-"
        takes_next = following.lower() in _BOOLEANS if switch else not following.startswith("-")
        if not equals and takes_next:
            positions.append(index + 1)
        given = value if equals else following if takes_next else None
        found = _Flag(spelling, given, tuple(positions))
    return found


def problems(script: Script, frameworks: Mapping[str, str]) -> list[Problem]:
    return [*_precision(script), *_compiler(script), *_optimizer(script, frameworks)]


def _precision(script: Script) -> list[Problem]:
    found = []
    for name in ("fp16", "fp16_full_eval"):
        if (flag := _find(script.args, name, switch=True)) and flag.on:
            found.append(Problem("fp16-on-tpu", flag.spelling, _FP32_KEPT, flag.positions))
    if (flag := _find(script.args, "mixed_precision")) and flag.value == "fp16":
        found.append(Problem("fp16-on-tpu", f"{flag.spelling} fp16", _FP32_KEPT, flag.positions))
    if use := script.usage.find("fp16=True|mixed_precision=fp16"):
        found.append(Problem("fp16-on-tpu", str(use), _FP32_KEPT, by_hand="Remove it"))
    return found


def _compiler(script: Script) -> list[Problem]:
    found, rule = [], "torch-compile-backend"
    compiles = _find(script.args, "torch_compile", switch=True)
    backend = _find(script.args, "torch_compile_backend")
    if backend and not (backend.value or "").startswith("openxla"):
        subject, right = f"{backend.spelling} {backend.value}", (backend.spelling, "openxla")
        found.append(Problem(rule, subject, _NO_INDUCTOR, backend.positions, right))
    elif compiles and compiles.on and not backend:
        right = ("--torch_compile_backend", "openxla")
        found.append(Problem(rule, compiles.spelling, _NO_INDUCTOR, add=right))
    use = script.usage.find(r"torch_compile=True|torch\.compile", reached_only=True)
    if use and not script.usage.find("'openxla.*'"):
        found.append(Problem(rule, str(use), _NO_INDUCTOR, by_hand='Give it the "openxla" backend'))
    if (flag := _find(script.args, "gradient_checkpointing", switch=True)) and flag.on:
        cause = "torch.utils.checkpoint can fail on XLA, for want of a torch.xla module"
        advice = "If it does, drop it or use torch_xla.utils.checkpoint"
        found.append(Problem("gradient-checkpointing-on-xla", flag.spelling, cause, by_hand=advice))
    return found


def _optimizer(script: Script, frameworks: Mapping[str, str]) -> list[Problem]:
    rule, right, find = "fused-optimizer", ("--optim", "adamw_torch"), script.usage.find
    if flag := _find(script.args, "optim"):
        if flag.value != "adamw_torch_fused":
            return []
        return [Problem(rule, "--optim adamw_torch_fused", _NO_FUSED, flag.positions, right)]
    fused_by_default = release(frameworks.get("torch")) >= (2, 8) and release(
        frameworks.get("transformers")
    ) >= (4, 54)
    chosen = find(r"optim(izers|izer_cls_and_kwargs)?=.*") or any(
        '"optim"' in text for text in script.argument_files.values()
    )
    named = find("optim=adamw_torch_fused")
    if not find(TRAINER) or not (named or (fused_by_default and not chosen)):
        return []
    subject = str(named or "Trainer's default optimizer")
    reads_file = len(script.args) == 1 and script.args[0].endswith(".json")
    if find(r".*\b(HfArgumentParser|TrlParser)") and not named and not reads_file:
        return [Problem(rule, subject, _NO_FUSED, add=right)]
    by_hand = 'Give TrainingArguments optim="adamw_torch"'
    return [Problem(rule, subject, _NO_FUSED, by_hand=by_hand, unfuse=True)]


def rewrite(args: Sequence[str], found: Sequence[Problem]) -> list[str]:
    dropped = {position for problem in found for position in problem.drop}
    kept = [arg for position, arg in enumerate(args) if position not in dropped]
    end = kept.index("--") if "--" in kept else len(kept)
    return [*kept[:end], *(arg for problem in found for arg in problem.add), *kept[end:]]


def describe(problem: Problem, args: Sequence[str], fixing: bool) -> Notice:
    if not (fixing and problem.fixable):
        offer = ", or pass --fix-args" if problem.fixable else ""
        return Notice.warning(f"{problem.subject}: {problem.cause}. {problem.fix}{offer}.")
    edits = [
        f"dropped {shlex.join(args[at] for at in problem.drop)}" if problem.drop else "",
        f"added {shlex.join(problem.add)}" if problem.add else "",
        "changed the optimizer to adamw_torch" if problem.unfuse else "",
    ]
    return Notice.note(f"--fix-args {' and '.join(filter(None, edits))}: {problem.cause}.")
