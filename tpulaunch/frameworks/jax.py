"""JAX, and TensorFlow and Keras, which also drive every chip from one process."""

from __future__ import annotations

from tpulaunch.frameworks.base import CACHE_REASON, CacheSite, Framework
from tpulaunch.host import Host
from tpulaunch.model.environment import Environment
from tpulaunch.model.hardware import Share
from tpulaunch.script import Script
from tpulaunch.script.survey import JAX_LIBRARIES

USES_JAX = rf"({JAX_LIBRARIES})(\..+)?"
USES_TENSORFLOW = r"(tensorflow|keras|tf_keras|keras_hub|keras_nlp)(\..+)?"


class _WholeHost(Framework):
    """Keras may run on JAX, so JAX's variable counts for both."""

    uses_tpu = True
    on_cpu_variable = ("JAX_PLATFORMS", "cpu")
    per_device_engine = None

    def on_tpu(self, env: Environment, host: Host, share: Share, per_device: bool) -> None:
        if env.get("JAX_PLATFORMS") == "":
            env.unset("JAX_PLATFORMS", "when empty, it lets JAX fall back to CPU")

    def suits_gpus(self, env: Environment, host: Host) -> bool:
        return env.get("JAX_PLATFORMS") != "cpu"


class _Jax(_WholeHost):
    package = "jax"

    def keep_cache(
        self, env: Environment, host: Host, script: Script, site: CacheSite
    ) -> list[dict[str, str]]:
        folder = site.folder(host, "jax", "jaxlib")
        env.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder), CACHE_REASON)
        return []


JAX, TENSORFLOW = _Jax(), _WholeHost()
