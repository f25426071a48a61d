"""Send a cell or a function to the ranks, and bring values back.

Ranks never fork from the caller, and the caller never opens a device. So a launch can be repeated,
whatever the caller has imported and however the last launch ended.
"""
