"""Faults planted in the reference's source, at least one for each rule."""

from broken import config, maths, tokens, training, wiring

BROKEN = [fault for module in (config, wiring, tokens, maths, training) for fault in module.FAULTS]
