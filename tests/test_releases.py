"""What a release offered still works, and what it stored still opens. It wrote tests/data/release-1."""

import json
import os
import shutil
from pathlib import Path

from rig import interface, needs
from rig.cluster import make_key
from rig.tpu_api import OTHER_ZONE, OWN, TpuApi
from tpulaunch.cloud.ledger import LedgerEntry
from tpulaunch.model.outcome import FailureKind
from tpulaunch.records.store import Record
from tpulaunch.remote.code_sync import SyncedFolder
from tpulaunch.remote.run import reconnect

RELEASE = Path(__file__).with_name("data") / "release-1"


def restore(project, name):
    shutil.copytree(RELEASE / name, project.home, dirs_exist_ok=True)
    return project.home


def test_the_interface_has_only_grown(project):
    released = (RELEASE / "interface.txt").read_text().splitlines()
    assert len(released) > 200 and set(released) - set(interface.describe(project)) == set()


def test_a_run_record_opens_whole(project):
    (path,) = restore(project, "local").glob("runs/*/run.json")
    assert project.last_run().items() >= json.loads(path.read_text()).items()
    assert project.cli("logs").stdout == path.with_name("output.log").read_text()
    assert "ValueError" in project.cli("logs", "--ranks", "0").stdout


def test_the_hosts_job_stores_give_their_outcome_and_logs(project):
    (folder,) = restore(project, "fan-out").glob("runs/*")
    with reconnect(record := Record(folder)) as hosts:
        hosts.each(hosts.check)
        outcome = hosts.verdict()
    stored = record.read()["outcome"]["failures"]
    assert outcome.to_dict()["failures"] == [{**each, "kind": "hang"} for each in stored]
    assert (outcome.status, outcome.kind) == (124, FailureKind.HANG) and "hung" in outcome.report
    assert project.cli("logs", "--ranks", "1").stdout == "started\n"


def test_a_hosts_code_folder_is_not_sent_again(project):
    (index,) = restore(project, "host").glob(".*.json")
    folder, sent = index.with_name(index.stem[1:]), json.loads(index.read_text())
    for name, (_, _, modified) in sent.items():
        os.utime(folder / name, ns=(modified, modified))  # git keeps no times.
    manifest = {name: facts[0] for name, facts in sent.items()}
    assert SyncedFolder(folder).compare({**manifest, "new.py": "- 0"}).wanted == ["new.py"]
    assert manifest and not SyncedFolder(folder).compare({}).wanted and not list(folder.iterdir())


@needs.cloud_client
@needs.program("ssh-keygen")
def test_the_cloud_ledger_finds_its_tpu_and_the_key_is_kept(project, call):
    key = make_key(restore(project, "cloud") / "cloud/id_ed25519")  # No key is committed.
    assert LedgerEntry(project.env, "lab", "box").read()["launch"]["job"]
    with TpuApi() as api:
        api.add_node("box", zone=OTHER_ZONE, labels=OWN)
        call("tpu", "delete", "box", env=api.environ)
        assert not api.everything
        call("tpu", "create", "box", "--type", "v5e-4", env=api.environ)
        assert [key in node["metadata"]["ssh-keys"] for node in api.nodes.values()] == [True]
