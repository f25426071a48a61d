"""Turn a test host's process 1 into real systemd, fenced off from the machine that it runs on.

It sees a cgroup of its own, only the units written here, private /etc, /var and /opt, and nothing
else that can be written.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from fake_host import mount

SYSTEMD = "/lib/systemd/systemd"
CLONE_NEWCGROUP = 0x02000000
DISK = Path("/run/disk")
UNITS = {
    **{f"{name}.target": "[Unit]\n" for name in ("sysinit", "basic", "shutdown")},
    "default.target": "[Unit]\nWants=google-startup-scripts.service\n",
    "google-startup-scripts.service": (
        f"[Service]\nType=oneshot\nExecStart=/bin/bash {DISK}/startup-script\n"
    ),
    "service.d/log.conf": f"[Service]\nStandardOutput=append:{DISK}/journal\n",
}


def make_etc(etc, environ):
    subprocess.run(["cp", "-a", "/etc", etc], check=True)
    for folder in ("systemd", "apt"):
        shutil.rmtree(etc / folder)
    (etc / "hostname").unlink(missing_ok=True)
    variables = " ".join(shlex.quote(f"{name}={value}") for name, value in environ.items())
    files = {
        **{f"systemd/system/{name}": text for name, text in UNITS.items()},
        "systemd/system.conf": f"[Manager]\nDefaultEnvironment={variables}\n",
        "apt/sources.list": f"deb [trusted=yes] file:{DISK}/debs ./\n",
        "gitconfig": "[safe]\ndirectory = *\n",  # The tests' repositories belong to root.
        "machine-id": os.urandom(16).hex() + "\n",
    }
    for name, text in files.items():
        (etc / name).parent.mkdir(parents=True, exist_ok=True)
        (etc / name).write_text(text)


def boot(environ, cgroup):
    if not (DISK / "etc").exists():
        make_etc(DISK / "etc", environ)
        for folder in (
            "lib/dpkg/updates",
            "lib/dpkg/info",
            "lib/apt/lists",
            "cache/apt",
            "log/apt",
        ):
            (DISK / "var" / folder).mkdir(parents=True, exist_ok=True)
        (DISK / "var/lib/dpkg/status").touch()
    for folder in ("etc", "var", "opt", "usr/local/bin"):
        (DISK / folder).mkdir(parents=True, exist_ok=True)
        mount("--bind", DISK / folder, f"/{folder}")

    huge_pages = Path("/sys/kernel/mm/transparent_hugepage")  # The fake chips hide the real one.
    huge_pages.mkdir(parents=True)
    (huge_pages / "enabled").write_text("madvise\n")
    for device in Path("/dev/vfio").iterdir():
        device.chmod(0o600)

    os.mkdir(cgroup)
    Path(cgroup, "cgroup.procs").write_text("0")
    assert ctypes.CDLL(None).unshare(CLONE_NEWCGROUP) == 0
    mount("-t", "cgroup2", "none", "/sys/fs/cgroup")
    mount("--bind", "/proc/sys", "/proc/sys")
    for folder in ("/proc/sys", "/sys", "/"):
        mount("-o", "remount,bind,ro", folder)

    print("up", flush=True)
    variables = {
        "container": "test",
        "SYSTEMD_UNIT_PATH": "/etc/systemd/system",
        "SYSTEMD_GENERATOR_PATH": "/nonexistent",
    }
    harmless = "--bounding-set=-sys_boot,-sys_module,-sys_time,-sys_rawio,-mknod"
    os.execve(shutil.which("setpriv"), ["setpriv", harmless, SYSTEMD, "--system"], variables)
