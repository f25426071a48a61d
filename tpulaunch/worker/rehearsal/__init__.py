"""Rehearse data-parallel torch_xla: each rank is a process with one real XLA CPU device.

XLA's own CPU collectives deadlock when the ranks' graphs differ at all. So `identity` makes
torch_xla take the processes for one slice, and `collectives` carries tensors between them by gloo.
"""
