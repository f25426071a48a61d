"""One module for each engine that starts ranks. Each has `drive(job)`, run in the driver."""
