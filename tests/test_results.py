"""Results and running jobs on real hosts, with a client that edits, repeats itself and dies."""

import signal
import subprocess
import sys

import pytest

from rig import needs
from rig.cluster import GATEWAY
from rig.metadata_server import MetadataServer
from rig.project import wait_until
from rig.tpu_api import OWN, ZONE, TpuApi

pytestmark = [pytest.mark.hosts, needs.test_hosts, needs.cloud_client]

BOX = (ZONE, "box")
ON_A_NEW_TPU = ["run", "--tpu", "box", "--create", "v5e-4", "--delete-after"]
WAITS = """
import os, sys, time
print(os.getenv("LR"), file=open(f"{sys.argv[1]}/starts", "a"), flush=True)
while not os.path.exists(f"{sys.argv[1]}/enough"):
    time.sleep(0.05)
open("result", "w").write(text := open("config").read() + os.getenv("LR", ""))
print(text)
"""


@pytest.fixture
def api(project, cluster):
    with TpuApi(cluster) as api:
        project.env |= {**api.environ, "TPULAUNCH_HOST_TIMEOUT": "2"}
        yield api


@pytest.fixture
def job(project, cluster):
    class Job:
        target = ("train.py", cluster.bucket)

        @property
        def starts(self):
            return (cluster.bucket / "starts").read_text().split()

        def start(self, *command, **options):
            before = len(self.starts)
            client = project.start(*command, *self.target, **options)
            wait_until(lambda: len(self.starts) > before or client.poll() is not None, "the job")
            return client

        def end(self):
            (cluster.bucket / "enough").touch()

        def abandon(self, *command):
            client = self.start(*command)
            client.send_signal(signal.SIGHUP)
            assert "`tpulaunch fetch " in project.finish(client, 129).stderr
            self.end()
            cluster.wait_until_idle()

    project.write("train.py", WAITS)
    project.write("config", "first")
    (cluster.bucket / "starts").touch()
    (cluster.bucket / "starts").chmod(0o666)
    return Job()


def test_an_edit_and_a_second_launch_disturb_no_running_job(project, cluster, job):
    cluster.add()
    project.write("result", "old")
    first = job.start("run", *cluster.flags(), "--fetch", ".")
    project.write("config", "second")
    project.write("result", "my notes")
    second = job.start("run", *cluster.flags())
    job.end()
    first, second = project.finish(first), project.finish(second)
    assert (first.stdout, second.stdout) == ("first\n", "second\n")
    assert "is using the job's folder" in second.stderr and "result.kept-1" in first.stderr
    kept = [(project / name).read_text() for name in ("config", "result", "result.kept-1")]
    assert kept == ["second", "my notes", "first"]


def test_results_are_fetched_after_a_closed_terminal(project, cluster, job):
    cluster.add()
    job.abandon("run", *cluster.flags(), "--fetch", "result")
    assert "brings back its results" in project.cli("ps").stderr
    project.cli("fetch", cwd=project.folder.parent)
    assert (project / "result").read_text() == "first" and not project.cli("ps").stderr
    assert (
        "no host has it" in project.cli("fetch", project.last_run()["id"], "no", status=255).stderr
    )


def test_fetch_corrects_a_path_and_completes_the_deletion(project, api, job):
    job.abandon(*ON_A_NEW_TPU, "--fetch", "reslut")
    for paths in ([], ["config"]):
        assert "but the job made result" in project.cli("fetch", *paths, status=255).stderr
    assert api.everything == [BOX]
    assert "deleted box" in project.cli("fetch", "result").stderr and not api.everything
    assert (project / "result").read_text() == "first" and len(job.starts) == 1
    assert "first" in project.cli("logs", "--ranks", 0).stdout
    assert "Its TPU has gone" in project.refused("fetch")


def test_a_repeated_command_takes_over_only_its_own_job(project, api, job):
    job.abandon(*ON_A_NEW_TPU, "--env=LR=1", "--fetch=result")
    project.cli(*ON_A_NEW_TPU, "--env=LR=2", "--fetch=reslut", *job.target, status=255)
    project.write("log.txt", "added")
    project.cli(*ON_A_NEW_TPU, "--env=LR=2", "--fetch=result", *job.target)
    assert job.starts == ["1", "2"] and (project / "result").read_text() == "first2"
    assert not api.everything


def test_a_tpu_is_kept_for_another_machines_job_and_then_for_its_results(
    project, cluster, api, job
):
    api.add_node("box", labels=OWN)
    first = job.start("run", "--tpu", "box", "--fetch", "result")
    elsewhere = {"cwd": project.write("../other/quick.py").parent}
    elsewhere["env"] = {"TPULAUNCH_HOME": str(project.folder.parent / "other-home")}
    command = ["--tpu", "box", "--delete-after", "quick.py"]
    assert "keeping box" in project.run(*command, **elsewhere).stderr
    first.kill()
    job.end()
    cluster.wait_until_idle()
    assert "have not been fetched" in project.run(*command, **elsewhere).stderr
    project.cli("fetch")
    assert "deleted box" in project.run(*command, **elsewhere).stderr


def test_a_failed_setup_keeps_no_tpu(project, api, job):
    assert "status 3" in project.refused(*ON_A_NEW_TPU, "--setup", "exit 3", *job.target)
    assert api.created == [BOX] and not api.everything


def test_setup_waits_for_no_daemon_and_ends_with_ctrl_c(project, cluster):
    (host,) = cluster.add()
    project.write("train.py")
    client = project.start("run", *cluster.flags(), "--setup", "sleep 9998 & wait", "train.py")
    wait_until(lambda: "sleep 9998 " in host.jobs(), "--setup")
    client.send_signal(signal.SIGINT)
    project.finish(client, 130)
    cluster.wait_until_idle()
    project.run(*cluster.flags(), "--setup", "sleep 9999 &", "train.py")
    assert "sleep 9999 " in host.jobs()


def test_a_stop_just_after_ready_is_an_interruption(project, cluster, job):
    cluster.add()
    client = project.start("run", *cluster.flags(), "--python", sys.executable, *job.target)
    assert any("ready" in line for line in client.stderr)
    client.send_signal(signal.SIGINT)
    project.finish(client, 130)
    cluster.wait_until_idle()


@pytest.mark.parametrize("interrupts", [False, True])
def test_a_host_with_a_full_disk_still_stops_and_reports(project, cluster, interrupts):
    (host,) = cluster.add()
    mount = host.enter("mount", "-t", "tmpfs", "-o", "size=8m,uid=2000", "none", "/home/tester")
    subprocess.run(list(map(str, mount)), check=True)
    source = f"""
    import os, time
    os.system("yes > big")
    open("{cluster.bucket}/full", "w")
    time.sleep({9999 * interrupts})
    """
    client = project.start("run", *cluster.flags(), project.write("train.py", source))
    if interrupts:
        wait_until((cluster.bucket / "full").exists)
        client.send_signal(signal.SIGINT)
    project.finish(client, 130 * interrupts)
    cluster.wait_until_idle()


def test_a_preemption_notice_reaches_a_job_on_plain_hosts(project, cluster, job):
    with MetadataServer({"preempted": "FALSE"}, GATEWAY) as server:
        variables = {"GCE_METADATA_HOST": server.address, "TPU_SKIP_MDS_QUERY": None}
        cluster.add(environ=lambda _: variables)
        client = job.start("run", *cluster.flags())
        server.values["preempted"] = "TRUE"
        assert "announced preemption to host 0" in project.finish(client, 143).stderr
        assert list(server.values) == ["preempted"]


def test_a_spot_tpu_that_google_deletes_is_made_again(project, api, job):
    client = job.start(*ON_A_NEW_TPU, "--spot", "--grace", 1)
    api.take_back(BOX)
    wait_until(lambda: len(job.starts) == 2 or client.poll() is not None, "the second TPU")
    with api.lock:  # This time the notice is all that tells, and the VM does not outlast it.
        api.announce(BOX)
        assert any("announced preemption" in line for line in client.stderr)
        api.delete_node(BOX)
    job.end()
    assert project.finish(client).stdout == "first\n" and api.created == [BOX] * 3


def test_os_login_on_the_project_is_suspected(project, cluster, api):
    api.project_has_os_login = True
    client = project.start(*ON_A_NEW_TPU, project.write("train.py"))
    assert any("OS Login" in line and "--ssh-config" in line for line in client.stderr)
    client.send_signal(signal.SIGINT)
    project.finish(client, 130)
    assert not api.everything
    api.add_node("box")
    project.run("--tpu", "box", "--ssh-config", cluster.config, "train.py")
