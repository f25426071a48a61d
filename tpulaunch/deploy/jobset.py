"""A JobSet that runs `tpulaunch run` on every host of some GKE slices."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from tpulaunch.deploy import templates
from tpulaunch.errors import LaunchError
from tpulaunch.model.hardware import SliceType
from tpulaunch.model.job import RESTARTS

_ACCELERATOR_LABELS = {
    "v3": "tpu-v3-slice",
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "7x": "tpu7x",
}
# A pod is named NAME-slice-REPLICA-INDEX-xxxxx, in 63 characters.
_LONGEST_NAME = 40


def default_name(target: str) -> str:
    stem = target.rpartition("/")[2].partition(":")[0].removesuffix(".py")
    words = re.sub("[^a-z0-9]+", "-", stem.lower()).lstrip("-0123456789")
    return words[:_LONGEST_NAME].strip("-") or "job"


def _yaml(value: object) -> str:
    """JSON is YAML, but for surrogate pairs and the characters that YAML takes for line ends."""
    text = json.dumps(value, ensure_ascii=False)
    if re.search("[\ud800-\udfff]", text):
        raise LaunchError(
            "A manifest cannot hold bytes that are not UTF-8. Rename or re-encode them."
        )
    return re.sub(
        "[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda c: f"\\u{ord(c[0]):04x}", text
    )


def _literal(text: str) -> str:
    return text.replace("$", "$$")  # Kubernetes would expand $(NAME).


def render(
    name: str,
    kind: SliceType,
    slices: int,
    image: str,
    command: Sequence[str],
    env: Mapping[str, str],
    secret: str | None,
    spot: bool,
    max_restarts: int,
    restart_args: Sequence[str],
    grace: float,
) -> str:
    if not re.fullmatch(rf"[a-z]([a-z0-9-]{{0,{_LONGEST_NAME - 2}}}[a-z0-9])?", name):
        raise LaunchError(
            f"--name takes up to {_LONGEST_NAME} lower-case letters, digits and hyphens, starting "
            "with a letter."
        )
    if not (label := _ACCELERATOR_LABELS.get(kind.generation.name)):
        raise LaunchError(f"GKE has no {kind.generation}. Use `tpulaunch tpu create` for it.")
    templates.refuse_secrets(
        env,
        [*command, *restart_args],
        "a manifest is readable by others",
        "Put it in a Kubernetes Secret, and name that with --secret.",
    )
    selectors = {
        "cloud.google.com/gke-tpu-accelerator": label,
        "cloud.google.com/gke-tpu-topology": "x".join(
            map(str, kind.topology[: kind.generation.axes])
        ),
        **({"cloud.google.com/gke-spot": "true"} if spot else {}),
    }
    # A slice of several hosts is a node pool of its own. Slices of one host can share a pool.
    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    variables: list[object] = [{"name": key, "value": _literal(text)} for key, text in env.items()]
    attempt = "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']"
    variables.append({"name": RESTARTS, "valueFrom": {"fieldRef": {"fieldPath": attempt}}})
    values = {
        "name": name,
        "annotations": exclusive if kind.hosts > 1 else {},
        "max_restarts": max_restarts,
        "slices": slices,
        "hosts": kind.hosts,
        "chips": str(kind.chips_per_host),
        "grace": int(grace) + 10,
        "selectors": selectors,
        "image": image,
        "command": list(map(_literal, command)),
        "env": variables,
        "env_from": [{"secretRef": {"name": secret}}] if secret else [],
    }
    return templates.render("jobset.yaml", **{key: _yaml(value) for key, value in values.items()})
