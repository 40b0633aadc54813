"""The context in which a model uses its device, and the record of that device's failure."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from foredraft._types.errors import ForedraftError


class DeviceStatus:
    """Whether a model may still run. Its parts share this, so that none need refer to the model."""

    def __init__(self, device: torch.device) -> None:
        self.fault: str | None = None
        self.is_halted = False
        self._device = device

    def check_running(self) -> None:
        if self.is_halted:
            raise RuntimeError("the model has been halted")

    @contextmanager
    def context(self) -> Iterator[None]:
        """Enters inference mode, selects the device, and turns its failures into ForedraftError.

        Both settings are thread-local, and any thread may call a model, so every call sets them.
        """
        device = self._device
        selected = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        try:
            with torch.inference_mode(), selected:
                yield
        except torch.OutOfMemoryError:
            raise ForedraftError(
                f"{device} has run out of memory; lower kv_cache_tokens, or free some of its memory"
            ) from None
        except torch.AcceleratorError as error:  # The device stays unusable until the process ends.
            self.fault = f"{device} has failed: {str(error).splitlines()[0]}"
            raise ForedraftError(self.fault) from error
