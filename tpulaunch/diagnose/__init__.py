"""Name the cause and the fix: before a launch from the host, and after it from a log."""
