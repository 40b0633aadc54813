"""How much work one pass should take on, which depends on the hardware that runs it."""

from typing import NamedTuple

from foredraft._core.cost_priors import CPU_PRIOR, GPU_PRIOR, CostPrior
from foredraft._core.interfaces import Network
from foredraft._core.records import MAX_BATCH, PREFILL_ROWS


class Limits(NamedTuple):
    prefill_rows: int  # A longer prefill chunk is no faster, and delays new requests.
    # Decoding sequences wait for every pass. So while there are any, a prefill chunk is only just
    # large enough to use the processor fully.
    prefill_rows_while_decoding: int
    decode_rows: int  # Drafts shrink so that their pass has no more rows than this.
    logit_rows: int  # The most rows of logits in a pass, if memory allows.
    sequences: int  # The most that run at once.
    cost_prior: CostPrior
    draft_waits_once: bool  # Whether a round's draft steps are queued without waiting for each.

    def fitted_to(self, model: Network) -> "Limits":
        """These limits, with a prefill chunk that the model's sliding windows have pages for."""
        rows = model.cache_groups.longest_chunk(model.page_count * model.page_size)
        return self._replace(prefill_rows=min(self.prefill_rows, rows))


CPU_LIMITS = Limits(
    prefill_rows=PREFILL_ROWS,
    prefill_rows_while_decoding=32,
    decode_rows=2048,  # The rows of logits always run out first.
    logit_rows=1024,
    sequences=MAX_BATCH,
    cost_prior=CPU_PRIOR,
    draft_waits_once=False,
)
GPU_LIMITS = Limits(
    prefill_rows=2048,
    prefill_rows_while_decoding=256,  # The ridge point of the fastest cards. See cost_priors.py.
    decode_rows=512,  # The largest CUDA graph. It is so far past the ridge that no draft pays.
    logit_rows=512,
    sequences=128,
    cost_prior=GPU_PRIOR,
    draft_waits_once=True,
)
# Without the kernels, a pass has a mask of sequences x longest segment x longest text. So it keeps
# a CPU's sizes, though its rows are as cheap as on any GPU.
REFERENCE_GPU_LIMITS = CPU_LIMITS._replace(cost_prior=GPU_PRIOR, draft_waits_once=True)
