"""Advantage estimators and losses."""

from rlref.algorithms.advantages import ADV_ESTIMATOR_REGISTRY

__all__ = ["ADV_ESTIMATOR_REGISTRY"]
