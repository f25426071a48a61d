"""The part that runs inside the job, and the only one that imports a framework.

docs/development.md draws its processes. It needs only the standard library, because the job's
Python may not be the launcher's.
"""
