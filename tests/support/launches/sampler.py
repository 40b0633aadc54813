import torch

from foredraft._backends.torch.kernels.sampler import TritonSampler
from support.launches import meta
from support.sampling import query


def launch():
    sampler = TritonSampler(
        meta(16, 128256),
        [query(128256, temperature=1.0, top_p=0.9)] * 16,
        meta(16, 3, dtype=torch.int64),
    )
    sampler.top_k(32, noisy=True)
    sampler.probabilities()
