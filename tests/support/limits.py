"""A GPU's limits and cost priors, for engines that run natively."""

from unittest import mock

from foredraft._backends.placement import Placement
from foredraft._core.limits import GPU_LIMITS


def native_gpu_limits():
    """An LLM that is opened within this keeps them for good. A native model cannot queue passes."""
    return mock.patch.object(Placement, "limits", GPU_LIMITS._replace(draft_waits_once=False))
