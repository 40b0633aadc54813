import torch

from foredraft._backends.torch.attention import PagedKvCache
from foredraft._backends.torch.kernels.attention import RaggedAttention
from foredraft._backends.torch.ragged_batch import RaggedBatch, RaggedShape
from foredraft._models.cache_shapes import KvShape
from support.launches import meta

# The heads, KV cache and sinks of Llama 3.1 8B, gpt-oss, and Gemma 4's two kinds of layer.
LAYERS = [
    (32, KvShape(8, 128), False),
    (64, KvShape(8, 64, 128), True),
    (16, KvShape(8, 256, 1024), False),
    (16, KvShape(2, 512), False),
]


def launch():
    batch = RaggedBatch(RaggedShape(16, 16, 1, 0, 1).bucket(), meta(1 << 14, dtype=torch.int32))
    for heads, shape, has_sinks in LAYERS:
        cache = PagedKvCache({0: shape}, 4096, 4096, torch.bfloat16, torch.device("meta"))
        attention, kv = RaggedAttention(cache, batch), meta(16, shape.kv_heads * shape.head_dim)
        attention.write(kv, kv, 0)
        attention.attend(
            meta(16, heads * shape.head_dim), 0, 0.1, meta(heads) if has_sinks else None
        )
