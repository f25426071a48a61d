"""Point out the lines of a script that were written for a GPU, and what each becomes on XLA."""

from __future__ import annotations

from tpulaunch.script import Script

_CHOOSING_THE_DEVICE = (
    (r"torch\.cuda\.is_available", "is False here, so it falls back to CPU; use torch_xla.device()"),
    (r".*(?<!torch)\.cuda", "becomes .to(torch_xla.device())"),
    (r"'cuda(:\d*)?'", "becomes torch_xla.device()"),
    (r"'nccl'", "becomes init_process_group('xla', init_method='xla://')"),
)  # fmt: skip
_USING_IT = (
    (r"torch\.cuda\.set_device", "goes: each rank has one device"),
    (r"torch\.cuda\.synchronize", "becomes torch_xla.sync(wait=True)"),
    (r"torch\.(cuda\.)?amp\.GradScaler", "goes: bf16 needs no scaling"),
    (r"torch\.cuda\.amp\.autocast", "becomes torch.autocast('xla', torch.bfloat16)"),
)


def lines(script: Script) -> list[str]:
    def found(ports: tuple[tuple[str, str], ...]) -> list[str]:
        uses = ((script.usage.find(pattern, reached_only=True), port) for pattern, port in ports)
        return [f"{use} {port}" for use, port in uses if use]

    chosen = found(_CHOOSING_THE_DEVICE)
    return chosen and [*chosen, *found(_USING_IT)]
