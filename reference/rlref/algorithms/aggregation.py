"""From a loss for each token to one number."""

from torch import Tensor

from rlref.algorithms.masked import check_shapes, live, masked_mean
from rlref.errors import UsageError, suggest

LOSS_AGG_MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")


def agg_loss(
    loss_mat: Tensor,
    loss_mask: Tensor,
    loss_agg_mode: str,
    dp_size: int = 1,
    batch_num_tokens: int | None = None,
    global_batch_size: int | None = None,
    loss_scale_factor: float | None = None,
) -> Tensor:
    """A micro-batch's share of the whole batch's loss, times `dp_size`, by which data parallelism will divide.

    The whole batch has `batch_num_tokens` live tokens in `global_batch_size` responses. Without them, this is all of
    it. `seq-mean-token-sum-norm` (Liu et al., arXiv:2503.20783) divides by `loss_scale_factor`, or else by the width.
    """
    check_shapes(loss_mask, loss_mat=loss_mat)
    if loss_agg_mode not in LOSS_AGG_MODES:
        raise UsageError(f"{loss_agg_mode!r} is no known loss_agg_mode. {suggest(loss_agg_mode, LOSS_AGG_MODES)}")
    mask = loss_mask.bool()

    def whole(count: int | None, here: Tensor, name: str) -> Tensor | int:
        if count is None and dp_size > 1:
            raise UsageError(f"With dp_size={dp_size}, {loss_agg_mode} needs {name}, counted over all ranks.")
        return here.sum().clamp(min=1) if count is None else max(count, 1)

    per_row = (
        masked_mean(loss_mat, mask, -1) if loss_agg_mode == "seq-mean-token-mean" else live(loss_mat, mask).sum(-1)
    )
    loss = per_row.sum() * dp_size
    if loss_agg_mode == "token-mean":
        loss = loss / whole(batch_num_tokens, mask, "batch_num_tokens")
    if loss_agg_mode.startswith("seq-mean"):
        loss = loss / whole(global_batch_size, mask.any(-1), "global_batch_size")
    if loss_agg_mode == "seq-mean-token-sum-norm":
        loss = loss / (loss_scale_factor or mask.shape[-1])
    return loss
