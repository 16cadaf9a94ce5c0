"""Faults planted in the reference's source, at least one for each rule."""

from broken import config, wiring

BROKEN = [*config.FAULTS, *wiring.FAULTS]
