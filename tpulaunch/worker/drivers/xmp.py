"""torch_xla's `xmp.spawn`, under supervision.

torch_xla still counts the chips, derives each process's variables and starts the runtime. Only
its two executors are replaced, because they hide failures: the process pool waits for every rank
before it reports one, and the thread pool keeps the script off the main thread.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

from tpulaunch.model import events
from tpulaunch.model.job import Device, Job
from tpulaunch.worker import pool, preload, script, threads
from tpulaunch.worker.context import current, notify
from tpulaunch.worker.drivers import ranks
from tpulaunch.worker.patches import dispatch
from tpulaunch.worker.rank import attach_process, running_rank, wait_for_other_ranks


def drive(job: Job) -> None:
    import torch_xla.distributed.xla_multiprocessing as xmp

    if job.runtime == "xrt":
        xmp.spawn(run_xrt_rank, nprocs=job.processes, start_method="fork")
    else:
        xmp.spawn(script.run)


def run_xrt_rank(index: int) -> None:
    """XRT has no executors to replace, so each of its processes announces itself."""
    context = current()
    if context.job.processes > 1:
        context.channel.send(events.Forked(is_driver=False))
        attach_process(index)
    with running_rank(index):
        script.run(index)


def supervise(pjrt: Any) -> None:
    futures = types.SimpleNamespace(ProcessPoolExecutor=_Processes, ThreadPoolExecutor=_Threads)
    pjrt.concurrent = types.SimpleNamespace(futures=futures)
    spawn = pjrt.spawn

    @functools.wraps(spawn)
    def spawn_on_every_chip(
        fn: Any, nprocs: int | None = None, start_method: str = "spawn", args: Any = ()
    ) -> Any:
        if nprocs != 1:
            dispatch.become_spawner()
        job, state = current().job, threads.this_rank()
        if state and job.replicates:  # --engine has already put this script on every device.
            return fn(state.rank, *args)
        if nprocs == 1 and not job.replicates:
            return spawn(fn, nprocs, start_method, args)
        if nprocs not in (None, job.ranks, job.processes) and not job.replicates:
            notify(f"note: nprocs={nprocs} ignored: torch_xla runs on one device or on all of them")
        return spawn(fn, None, start_method, args)

    pjrt.spawn = spawn_on_every_chip


class _Processes(contextlib.nullcontext["_Processes"]):
    def __init__(self, max_workers: int, mp_context: Any) -> None:
        super().__init__(self)
        job = current().job
        # A cell's functions cannot be imported, so only a fork can hand them on.
        cell_spawns = job.spawns_itself and job.payload is not None
        self._forks = cell_spawns or mp_context.get_start_method() == "fork"

    def map(self, function: Callable[[int], Any], indices: Iterable[int]) -> list[Any]:
        job = current().job
        if job.rehearses_xla:  # On CPU, torch_xla would start one process.
            function = functools.partial(_rehearse, function, ranks.store_address(job))
            indices = range(job.processes)
        elif job.device is Device.TPU:
            function = functools.partial(_stay_to_the_end, function)
        tasks = [functools.partial(function, index) for index in indices]
        if not tasks:
            import torch_xla

            raise RuntimeError(
                f"torch_xla {torch_xla.__version__} does not know this TPU's chips. Upgrade it."
            )
        results = pool.run_forked(tasks) if self._forks else pool.run_fresh(tasks)
        # torch_xla wants results by ordinal, even from a process that left by os._exit(0).
        return [result or {-1 - index: None} for index, result in enumerate(results)]


def _stay_to_the_end(function: Callable[[int], Any], index: int) -> Any:
    """As the stock pool's processes do. libtpu may abort the slice when one of them goes."""
    result = function(index)
    wait_for_other_ranks()
    return result


def _rehearse(function: Callable[..., Any], store_address: tuple[str, int], index: int) -> Any:
    from tpulaunch.worker.rehearsal import identity

    job = current().job
    identity.assume(job.first_rank + index, *store_address)
    return function(index, local_world_size=job.processes)


class _Threads(contextlib.nullcontext["_Threads"]):
    """Runs the first device on the main thread, where signals and Ctrl-C arrive."""

    def __init__(self, max_workers: int) -> None:
        super().__init__(self)

    def map(self, function: Callable[[str], Any], devices: list[str]) -> list[Any]:
        from torch_xla import _XLAC

        devices = devices[:1] if current().job.debug else devices
        results = dict.fromkeys(devices)

        def run(device: str) -> None:
            with running_rank(_XLAC._xla_get_device_ordinal(device)) as state:
                state.select_device = functools.partial(_XLAC._xla_set_default_device, device)
                results[device] = function(device)

        others = [threading.Thread(target=run, args=(device,)) for device in devices[1:]]
        if others:
            _prepare_for_threads()
        for thread in others:
            thread.start()
        run(devices[0])
        for thread in others:
            thread.join()
        return list(results.values())


def _prepare_for_threads() -> None:
    # Lazy packages, such as transformers, fail when two threads make their first import at once.
    for entry in current().job.imports:
        with contextlib.suppress(ImportError):
            preload.import_one(entry)
    threads.separate_signals()
