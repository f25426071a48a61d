"""Many hosts.

On each host, a `member` meets the others at host 0's `hub`. From anywhere, a `fleet` of ssh
sessions talks to an `agent` on each host, which starts that host's `launcher`.
"""
