"""Datasets in verl's schema."""

from rlref.data.rl_dataset import RLHFDataset, create_rl_dataset
from rlref.data.sft_dataset import MultiTurnSFTDataset, create_sft_dataset

__all__ = ["MultiTurnSFTDataset", "RLHFDataset", "create_rl_dataset", "create_sft_dataset"]
