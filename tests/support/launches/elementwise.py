from foredraft._backends.torch.kernels import elementwise
from support.launches import meta


def launch():
    q, k, _ = meta(16, 6144).split([4096, 1024, 1024], 1)
    elementwise.norm(meta(16, 4096), 4096, 1e-5, meta(4096))
    elementwise.norm(meta(16, 4096), 4096, 1e-5, meta(4096), layer_norm=True)
    elementwise.norm(k, 128, 1e-5, gain=0.5)
    elementwise.rotary(q, meta(16, 2, 1, 2, 64), 128)
    gate, up = meta(16, 2 * 14336).split(14336, 1)
    for kind in ("silu", "gelu", "clamped_swiglu"):
        elementwise.activate(kind, gate, up)
    elementwise.activate("sigmoid", gate, None)
