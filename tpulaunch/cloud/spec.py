"""The request that creates a TPU. Nothing here sends it."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpulaunch.cloud import catalog
from tpulaunch.cloud.resources import Tpu, labels_of
from tpulaunch.cloud.service import Call, path
from tpulaunch.cloud.settings import Settings, need_zones
from tpulaunch.model.hardware import SliceType
from tpulaunch.options.groups import TpuOptions


@dataclass(frozen=True)
class TpuSpec:
    name: str
    kind: SliceType
    options: TpuOptions
    settings: Settings
    metadata: Mapping[str, str]
    for_a_run: bool = False  # And not for `tpu create`.

    def __post_init__(self) -> None:
        catalog.offer_of(self.kind)
        need_zones(self.settings.zones)

    @property
    def is_queued(self) -> bool:
        """Only a queued resource can have several slices, or name its reservation."""
        return bool(self.options.queued or self.options.slices > 1 or self.options.reservation)

    @property
    def warning(self) -> str | None:
        known = catalog.offer_of(self.kind).zones.split()
        if unknown := [zone for zone in self.settings.zones if zone not in known]:
            listed = f"{self.kind.generation} is listed in {', '.join(known)}"
            return f"warning: {listed}, and not in {', '.join(unknown)}"
        return None

    def is_met_by(self, tpu: Tpu) -> bool:
        return SliceType.try_parse(tpu.head.type) == self.kind and tpu.slices == self.options.slices

    def call(self, zone: str) -> Call:
        options, node = self.options, self._node()
        parent = path(self.settings.project, zone)
        if not self.is_queued:
            node["scheduling_config"] = {"spot": options.spot, "reserved": options.reserved}
            return Call("create_node", {"parent": parent, "node_id": self.name, "node": node})

        spec: dict[str, Any] = {"parent": parent, "node": node}
        if options.slices > 1:
            spec["multislice_params"] = {"node_count": options.slices, "node_id_prefix": self.name}
        else:
            spec["node_id"] = self.name
        queued: dict[str, Any] = {"tpu": {"node_spec": [spec]}}
        if options.spot:
            queued["spot"] = {}
        if options.reserved or options.reservation:
            queued["reservation_name"] = f"{parent}/reservations/{options.reservation or '-'}"
        request = {"parent": parent, "queued_resource_id": self.name, "queued_resource": queued}
        return Call("create_queued_resource", {**request, "request_id": str(uuid.uuid4())})

    def _node(self) -> dict[str, Any]:
        options = self.options
        network = {"network": options.network, "subnetwork": options.subnetwork}
        account = options.service_account
        return {
            "accelerator_type": str(self.kind),
            "runtime_version": options.runtime_version or catalog.offer_of(self.kind).image,
            "labels": labels_of(self.settings.user),
            "metadata": {"enable-guest-attributes": "TRUE", **self.metadata},
            "network_config": {
                "enable_external_ips": not (options.internal_ip or options.iap),
                **{key: value for key, value in network.items() if value},
            },
            **({"service_account": {"email": account}} if account else {}),
        }
