"""Make `jax.distributed.initialize()` right, whether or not the script calls it.

On one host it is not needed, and on Kaggle it would wait for a host named `local`. On several,
JAX's own detection fails on newer metadata, and a script that forgets the call half works.
"""

from __future__ import annotations

import functools
import inspect
import os
import signal
import threading
from typing import Any

from tpulaunch import network
from tpulaunch.job import Pod
from tpulaunch.worker import threads
from tpulaunch.worker.context import current
from tpulaunch.worker.rank import become_rank


def take_over(jax: Any) -> None:
    job = current().job
    if job.replicates or job.spawns_itself or job.engine == "spmd":
        return  # torch_xla has the chips, and borrows JAX only to build kernels.
    distributed, bridge = jax._src.distributed, jax._src.xla_bridge
    real = distributed.initialize
    signature = inspect.signature(real)

    @functools.wraps(real)
    def initialize(*args: Any, **kwargs: Any) -> None:
        given = {
            k: v for k, v in signature.bind(*args, **kwargs).arguments.items() if v is not None
        }
        if distributed.global_state.client is not None and job.pod:
            return
        if "coordinator_address" in given or os.environ.get("JAX_COORDINATOR_ADDRESS"):
            real(**given)
        elif job.pod:
            place = _place_in(job.pod)
            real(**{k: v for k, v in place.items() if k in signature.parameters} | given)

    distributed.initialize = jax.distributed.initialize = initialize
    if job.pod:
        _initialize_before_backends(jax, bridge, initialize)
    if job.pod and job.device != "tpu":
        _give_gloo_an_address(bridge, job.pod)


def _place_in(pod: Pod) -> dict[str, Any]:
    return {
        "coordinator_address": f"{pod.leader}:{pod.coordinator_port}",
        "num_processes": pod.size,
        "process_id": pod.index,
        "cluster_detection_method": "deactivate",
    }


def _initialize_before_backends(jax: Any, bridge: Any, initialize: Any) -> None:
    backends, first_call = bridge.backends, threading.Lock()

    def initialize_then_start() -> Any:
        if not first_call.acquire(blocking=False):
            return backends()
        handler = signal.getsignal(signal.SIGTERM)
        script_asked = jax._src.distributed.global_state.client is not None
        initialize()
        # JAX takes SIGTERM for its preemption service, which this script knows nothing of.
        if not script_asked and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        started = backends()
        if current().job.engine == "jax" and not threads.this_rank():
            become_rank(jax.process_index())
        return started

    bridge.backends = initialize_then_start


def _give_gloo_an_address(bridge: Any, pod: Pod) -> None:
    """It would use the host's own name, which its peers may not be able to reach."""
    address = network.own_address(pod)
    for name in ("_jax", "xla_client._xla"):
        library = functools.reduce(
            lambda at, part: getattr(at, part, None), name.split("."), bridge
        )
        if address and (make := getattr(library, "make_gloo_tcp_collectives", None)):
            library.make_gloo_tcp_collectives = functools.partial(make, hostname=address)
            return
