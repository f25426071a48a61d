"""On a pod, the driver becomes a rank once JAX has numbered the processes."""

from tpulaunch.model.job import Job
from tpulaunch.worker import script
from tpulaunch.worker.drivers import once


def drive(job: Job) -> None:
    if job.pod:
        script.run(job.first_rank)
    else:
        once.drive(job)
