"""Start one supervised process for each task, and wait for them all."""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from tpulaunch.worker import environ
from tpulaunch.worker.channel import memory_file, overwrite, read_all
from tpulaunch.worker.context import current
from tpulaunch.worker.rank import attach_process, reporting

Task = Callable[[], Any]


def run_fresh(tasks: Sequence[Task]) -> list[Any]:
    """As multiprocessing's `spawn` does, but from the nursery, with the imports already made."""
    context = current()
    # A script's own functions are found as `spawn` finds them, by running its top level again.
    reloads_main = not context.job.replicates
    setup = multiprocessing.spawn.get_preparation_data("rank") if reloads_main else {}
    if "authkey" in setup:
        setup["authkey"] = bytes(setup["authkey"])
    receipts = []
    for index, task in enumerate(tasks):
        pickled = bytes(ForkingPickler.dumps(task))
        resume = functools.partial(_resume, dict(os.environ), setup, pickled)
        receipts.append(context.orders.place(index, pickle.dumps(resume)))
    return _unpack([receipt.wait() for receipt in receipts])


def _resume(variables: dict[str, str], setup: dict[str, Any], task: bytes) -> Any:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
    environ.guard(current().job)
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # Makes a script with no main guard fail, instead of spawn forever.
    multiprocessing.spawn.prepare(setup)
    function = pickle.loads(task)
    del process._inheriting
    _apply_process_env()
    return function()


def _apply_process_env() -> None:
    context = current()
    if context.index is not None and context.index < len(context.job.process_env):
        os.environ.update(context.job.process_env[context.index])


def run_forked(tasks: Sequence[Task]) -> list[Any]:
    """Fork from the caller, for a script that asks for `fork` to share its state."""
    channel = current().channel
    files = [memory_file() for _ in tasks]
    fork = multiprocessing.get_context("fork")
    children = [
        fork.Process(target=_carry_out, args=(index, task, file))
        for index, (task, file) in enumerate(zip(tasks, files, strict=True))
    ]

    def report_exit(child: Any) -> None:
        child.join()
        channel.send("exited", child=child.pid, code=child.exitcode)

    for child in children:
        child.start()
    watchers = [threading.Thread(target=report_exit, args=(child,)) for child in children]
    for watcher in watchers:
        watcher.start()
    for watcher in watchers:
        watcher.join()
    results = [
        None if child.exitcode else read_all(file)
        for child, file in zip(children, files, strict=True)
    ]
    for file in files:
        os.close(file)
    return _unpack(results)


def _carry_out(index: int, task: Task, file: int) -> None:
    current().channel.send("forked", driver=False)
    attach_process(index)
    _apply_process_env()
    with reporting() as outcome:
        overwrite(file, pickle.dumps(task()))
    sys.exit(outcome.status)


def _unpack(results: list[bytes | None]) -> list[Any]:
    if None in results:
        _give_up()
    return [pickle.loads(result) if result else None for result in results]


def _give_up() -> NoReturn:
    """The supervisor has the real failure. The caller must not go on as if all had been well."""
    current().channel.send("abandoned")
    raise SystemExit(1)
