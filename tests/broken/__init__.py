"""Faults planted in the reference's source, at least one for each rule."""

from broken import config, generated, jobs, laws, maths, mistakes, tokens, training, wiring

BROKEN = [
    fault
    for module in (config, wiring, tokens, maths, training, jobs, mistakes, laws, generated)
    for fault in module.FAULTS
]
