"""Start a job on other hosts, over ssh.

Here, `run` keeps the record and `fanout` drives the `hosts`. There, an `agent` receives the code and
starts a `launcher`, which outlives the connection and writes to a `job_store`.
"""
