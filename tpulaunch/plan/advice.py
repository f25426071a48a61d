"""Warn of launches that would succeed, and yet not do what their author meant."""

from __future__ import annotations

from tpulaunch.engines import Choice
from tpulaunch.engines.base import IMPOSED
from tpulaunch.frameworks.torch_xla import TRAINER
from tpulaunch.model.job import Device
from tpulaunch.model.notice import Notice
from tpulaunch.plan import gpu_code
from tpulaunch.plan.placement import Placement
from tpulaunch.redact import redact_args
from tpulaunch.script import Script
from tpulaunch.script.modules import MAX_FOLLOWED_BYTES

_BROADCASTS = r".*\.(broadcast\w*|collective_broadcast|DistributedDataParallel)"
_SEEDS = r".*\b(manual_seed|set_seed|seed_everything|enable_full_determinism|load_state_dict)"
_TRAINS = rf"{TRAINER}|.*\.(backward|optimizer_step|prepare|step)|torch\.(nn|optim)\..+"
_LOADS = r".*\.from_pretrained|trl\..+"
_PROCESS_WIDE = r"(absl|hydra)(\..+)?"


def review(script: Script, choice: Choice, placement: Placement) -> list[Notice]:
    notices = []
    if script.idle_functions:
        name, functions = script.target.argv0, script.idle_functions
        notices.append(
            Notice.warning(
                f"{name} calls none of its functions. To run one, name it: {name}:{functions[-1]}"
            )
        )
    if script.launcher and script.launcher.set_aside:
        text = f"set aside these options of `{script.launcher.name}`: "
        notices.append(Notice.note(text + ", ".join(redact_args(script.launcher.set_aside))))
    if script.usage.is_cut_short and choice.reason != IMPOSED:
        text = f"only the nearest {MAX_FOLLOWED_BYTES >> 10} KiB of the code that it leads to were read"
        notices.append(Notice.note(text))
    other = None if script.target.program else choice.framework.per_device_engine
    gpu_lines = [] if choice.framework.uses_tpu else gpu_code.lines(script)
    if gpu_lines and placement.device in (Device.TPU, Device.REHEARSAL):
        text = "the script is written for a GPU, and will not use the TPU. See docs/porting.md:"
        notices.append(Notice.warning("\n  ".join([text, *gpu_lines])))
    elif choice.runs_plainly and other and not gpu_lines:
        other = "torchrun" if placement.device is Device.GPU else other
        notices.append(
            Notice.note(
                "running it once, because copies could overwrite each other's files. "
                f"--engine {other} runs one on each device."
            )
        )
    meant_for_xla = choice.framework.torch_xla and placement.device is not Device.GPU
    if choice.replicates and placement.threads > 1:
        notices += _about_threads(script, choice)
    elif choice.replicates and placement.processes > 1 and meant_for_xla and not script.sent:
        notices += _about_seeds(script, choice)
    return notices


def broadcasts(script: Script) -> bool:
    return bool(script.usage.find(_BROADCASTS))


def _about_seeds(script: Script, choice: Choice) -> list[Notice]:
    find = script.usage.find
    if (
        script.usage.is_cut_short
        or not find(_TRAINS)
        or find(rf"{_BROADCASTS}|{_SEEDS}|model_init=.*")
    ):
        return []
    if choice.framework.prepares_models and find(_LOADS):
        return []  # Loaded weights are equal, and the job itself will find any that are new.
    text = (
        "the script neither seeds nor broadcasts its weights, and nothing on XLA does it for you: "
        "each rank would train a different model. Call torch.manual_seed() before building the "
        "model, or xm.broadcast_master_param(model) after."
    )
    return [Notice.warning(text, "unequal-weights")]


def _about_threads(script: Script, choice: Choice) -> list[Notice]:
    find = script.usage.find
    shared = (
        "on this TPU two ranks are threads of one process. They share imported modules, "
        "os.environ and the random generators"
    )
    if choice.framework.prepares_models:
        text = f"{shared}, so tpulaunch will broadcast rank 0's initial weights, as DDP does."
        notices = [Notice.warning(text, "broadcast")]
    elif find(_TRAINS) and not find(_BROADCASTS):
        text = (
            f"{shared}, so even a seed will not give them equal weights. Call "
            "xm.broadcast_master_param(model) once the model is on the device."
        )
        notices = [Notice.warning(text)]
    else:
        notices = [Notice.warning(f"{shared}.")]
    if use := find(_PROCESS_WIDE) or script.usage.find_import(_PROCESS_WIDE):
        text = (
            f"{use} keeps its state for the whole process, so the second thread may fail on "
            "flags or a config that the first has defined. Parse them once and call xmp.spawn "
            "yourself, or use argparse."
        )
        notices.append(Notice.warning(text))
    return notices
