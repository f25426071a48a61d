"""The script starts its own ranks, through an `xmp.spawn` that is supervised."""

from tpulaunch.model.job import Job
from tpulaunch.worker import script


def drive(job: Job) -> None:
    script.run(0)
