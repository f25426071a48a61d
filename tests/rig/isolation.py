"""Cut the test run off from every network but its own loopback.

libtpu, torch_xla, JAX and google-auth all reach for Google's metadata server when they can.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1

# Port 9 is closed, so a lookup that gets this far fails at once.
GUARDS = {
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": "http://127.0.0.1:9",
    "CLOUDSDK_CONFIG": "/nonexistent",  # Else google-auth would find the developer's credentials.
    "HF_HUB_OFFLINE": "1",
}
INHERITED = (
    "TPU_", "XRT_", "PJRT_", "XLA_", "JAX_", "KAGGLE_", "COLAB_", "MEGASCALE_", "ACCELERATE_",
    "CLOUD_TPU_", "CLOUDSDK_", "GOOGLE_", "KUBERNETES_", "ISTPUVM", "TPULAUNCH_",
    "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE",
)  # fmt: skip


def isolate():
    """Returns whether the process has a private network. The variables are set either way."""
    for name in [name for name in os.environ if name.startswith(INHERITED)]:
        del os.environ[name]
    os.environ.update(GUARDS)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would pass its setting on to every job.
    if sys.platform != "linux":
        return False
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(CLONE_NEWNET | (CLONE_NEWUSER if user else 0)):
        return False
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    return True


# sshd changes user, which a user namespace does not allow. xdist's workers start inside one.
REAL_ROOT = os.environ.setdefault("RIG_REAL_USER", str(os.geteuid())) == "0"
PRIVATE_NETWORK = isolate()
