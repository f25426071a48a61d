"""The worker's entry point: `python boot.py JOB_FD CHANNEL_FD LIFELINE_FD`."""

import sys

if __name__ == "__main__":
    # Load this very copy of tpulaunch, and leave no trace of it on the script's sys.path.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]

    import importlib.util
    import os

    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("tpulaunch", f"{package}/__init__.py")
    assert spec and spec.loader
    sys.modules["tpulaunch"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tpulaunch"])

    from tpulaunch.worker.main import main

    main(*map(int, sys.argv[1:]))
