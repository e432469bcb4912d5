"""The operations, a file each. Each reads top down: its entry, its Functions, its operator, its launch."""
