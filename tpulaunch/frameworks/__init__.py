"""What each framework needs of its environment, on each kind of device. None is imported."""

from tpulaunch.frameworks.base import Framework

__all__ = ["Framework"]
