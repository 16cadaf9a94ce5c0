"""The worker: its loop, its isolation from the host, and simulated devices and hosts. It runs in the stack's Python."""
