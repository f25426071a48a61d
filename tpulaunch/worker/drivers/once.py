"""The driver is the host's only rank."""

from tpulaunch.model.job import Job
from tpulaunch.worker import script
from tpulaunch.worker.rank import running_rank


def drive(job: Job) -> None:
    with running_rank(job.first_rank):
        script.run(job.first_rank)
