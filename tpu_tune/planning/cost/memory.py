"""The peak memory of a step on one device."""

from dataclasses import dataclass

from tpu_tune.planning.cost import routing
from tpu_tune.planning.cost.workload import Workload


@dataclass(frozen=True)
class Memory:
    """Bytes."""

    weights: float
    optimizer: float
    """Adam's moments and the gradients."""
    activations: float
    """What is saved for the backward pass, and the largest working set."""

    @property
    def peak(self) -> float:
        return self.weights + self.optimizer + self.activations


def memory(w: Workload) -> Memory:
    weights = w.stored.blocks * w.stored_width + w.stored.tables * (4 if w.full else w.width)
    weights += 4 * (w.stored.adapters + w.stored.multi_token)
    gradients = 4 * min(w.passes, 2)  # Passes add theirs to a sum.
    working = 2 * w.copied + max(_loss_bytes(w), _block_bytes(w))
    if w.mesh["stage"] > 1:  # Every stage has room for all microbatches, and for their gradients.
        working += 2 * w.pipeline_microbatches * w.tokens * w.hidden * w.width / w.mesh["model"]
    return Memory(
        weights, w.trained * (2 * w.moment_width + gradients), w.blocks_run * saved_bytes(w) + working
    )


def _loss_bytes(w: Workload) -> float:
    logits = w.loss_chunk * w.local_vocab * (4 + w.width)
    # The head is copied to be split by vocabulary alone, and full tuning sums its gradient in float32.
    head = w.local_vocab * w.hidden * (w.width * (w.weight_shards * w.mesh["stage"] > 1) + 4 * w.full)
    return logits + head + 3 * w.own_tokens * w.hidden * w.width / w.mesh["model"]


def _block_bytes(w: Workload) -> float:
    """One block's backward pass."""
    scores = 0 if w.fused_attention else 3 * _score_bytes(w)
    arrays: float = w.width * (w.ffw_rows * 2 * w.local_ffw + w.tokens * (6 * w.hidden + 2 * w.query_width))
    widened = w.stored.gathered or (w.stored.blocks / w.layers if w.quantize or w.matmul else 0)
    return arrays + routing.working_bytes(w) + scores + widened * w.width * (1 + w.full)


def _score_bytes(w: Workload) -> float:
    return 4 * w.rows * w.seq_len**2 * w.attended_heads


def saved_bytes(w: Workload) -> float:
    """What one block keeps for the backward pass."""
    query, key = (width * w.head_padding for width in (w.query_width, w.key_width))
    attention = 2 * query + 2 * key
    ffw = 0 if w.may_overflow else w.local_ffw * w.ffw_rows / w.tokens
    residual = w.hidden / w.mesh["model"]
    residuals = residual * (2 + len(w.post_norms))
    widths = {
        "full": residual,
        "matmuls": residual + query,
        "ffw": residuals + attention,
        "projections": residuals + attention + (1 + w.gated) * ffw,
        "none": 8 * w.hidden + attention + 2 * w.query_width + 6 * ffw,
    }
    scores = 2 * _score_bytes(w) if w.recompute == "none" and not w.fused_attention else 0
    return w.tokens * w.width * widths[w.recompute] + scores
