import torch

from foredraft._backends.torch.kernels import recurrent
from foredraft._backends.torch.shard import log_width, state_shape
from foredraft._models.cache_shapes import ConvolutionShape, DeltaShape
from support.launches import meta


def floats(*shape):
    return meta(*shape, dtype=torch.float32)


def cache(shape):
    """The slots, the log and the plans."""
    slots, log = floats(256, *state_shape(shape)), floats(1024, log_width(shape))
    return slots, log, meta(512, dtype=torch.int32)


def launch():
    # Qwen3.5-9B convolves its keys and its values with four taps. LFM2 has three.
    q, k, v, _, _, beta = meta(16, 12352).split([2048, 2048, 4096, 4096, 32, 32], 1)
    for x, taps in ((k, 4), (v, 4), (meta(16, 2048), 3)):
        shape = ConvolutionShape(x.shape[1], taps)
        recurrent.convolve(x, floats(*shape), *cache(shape))
    for is_cyclic in (False, True):
        shape = DeltaShape(16, 32, 128, 128, is_cyclic)
        recurrent.delta_rule(q, k, v, floats(16, 32), beta, floats(32), shape, *cache(shape))
