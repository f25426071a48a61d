"""How each engine starts its ranks. A module's `drive(job)` runs in the job's first process."""
