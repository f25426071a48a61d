"""Process 1 of a test host: give it a disk and an address of its own, and run sshd or systemd."""

import json
import os
import pwd
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from fake_host import install_chips, mount

USER, UID = "tester", 2000


def replace_file(path, text):
    copy = Path("/run", Path(path).name)
    copy.write_text(text)
    mount("--bind", copy, path)


def make_disks(disk, hidden, kept):
    """The client's files vanish. The interpreters stay, even from a home closed to others."""
    handles = {path: os.open(path, os.O_PATH) for path in (disk, *kept)}
    closed = {p for path in kept for p in Path(path).parents if not p.stat().st_mode & 1}
    for folder in sorted({*map(str, closed), *hidden, "/run", "/dev/shm"}):
        if os.path.isdir(folder):
            mount("-t", "tmpfs", "-o", "mode=755", "none", folder)
    os.chmod("/dev/shm", 0o1777)

    def bind(handle, inside, place):
        os.makedirs(place, exist_ok=True)
        mount("--no-canonicalize", "--bind", f"/proc/{os.getpid()}/fd/{handle}/{inside}", place)

    bind(handles[disk], ".", "/run/disk")
    for name in ("home", "tmp"):
        bind(handles[disk], name, f"/{name}")
    for path in sorted(kept):
        bind(handles[path], ".", path)


def configure_sshd(environ):
    os.mkdir("/run/sshd")
    lines = [
        "HostKey /run/disk/host_key",
        "AuthorizedKeysFile /run/disk/authorized_keys",
        "StrictModes no",
        "PidFile none",
        "SetEnv " + " ".join(shlex.quote(f"{name}={value}") for name, value in environ.items()),
    ]
    Path("/run/sshd_config").write_text("\n".join(lines) + "\n")


def main():
    print("unshared", flush=True)
    spec = json.loads(sys.stdin.readline())  # It comes once eth0 is here.
    commands = f"link set lo up\naddr add {spec['address']}/16 dev eth0\nlink set eth0 up\n"
    subprocess.run(["ip", "-batch", "-"], input=commands.encode(), check=True)
    socket.sethostname(spec["name"])
    os.chdir("/")
    make_disks(spec["disk"], spec["hidden"], spec["kept"])
    if spec["chips"]:
        install_chips(spec["chips"], Path("/home/tpu_logs"))
        for path in ("/home/tpu_logs", *Path("/dev/vfio").glob("*")):
            os.chmod(path, 0o777)
    if spec["cgroup"]:
        import systemd_boot

        systemd_boot.boot(spec["environ"], spec["cgroup"])

    system = [
        ":".join(map(str, user)) for user in pwd.getpwall() if user.pw_name in ("root", "sshd")
    ]
    tester = f"{USER}:x:{UID}:{UID}::/home/{USER}:/bin/bash"
    replace_file("/etc/passwd", "\n".join([*system, tester, ""]))
    replace_file("/etc/hosts", spec["etc_hosts"])
    configure_sshd(spec["environ"])
    subprocess.run([spec["sshd"], "-f", "/run/sshd_config", "-E", "/run/disk/sshd.log"], check=True)
    print("up", flush=True)
    while True:
        os.wait()


if __name__ == "__main__":
    main()
