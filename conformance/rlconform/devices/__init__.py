"""Real and simulated accelerators, in the stack's interpreter."""
