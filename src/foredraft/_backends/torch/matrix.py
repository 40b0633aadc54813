"""A matrix as the kernels read it, and the reference's way to fill and to unpack it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from foredraft._backends.torch.blocks import BlockFields, quantize_blocks, split_blocks
from foredraft._backends.torch.formats import CHUNK_WEIGHTS, FACTOR_STEP, KEPT_FORMATS, PackedFormat
from foredraft._checkpoint import encodings
from foredraft._checkpoint.encodings import ByteRows

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class DeviceMatrix:
    """`formats` describes the planes. A plain matrix has just one, of [1, outputs, inputs]."""

    format: PackedFormat | None
    planes: tuple[Tensor, ...]
    inputs: range  # The columns of the checkpoint's matrix that this shard multiplies.
    dtype: torch.dtype  # What it unpacks to.
    # Constants for unpacking, which a CUDA graph could not upload later.
    levels: Tensor | None = None  # The format's table.
    bit_numbers: Tensor | None = None  # From 0 to 31.

    @classmethod
    def plain(cls, values: Tensor) -> "DeviceMatrix":
        return cls(None, (values[None],), range(values.shape[1]), values.dtype)

    @classmethod
    def empty(
        cls,
        packed: PackedFormat | None,
        outputs: int,
        inputs: range,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "DeviceMatrix":
        if packed is None:
            values = torch.empty(1, outputs, len(inputs), dtype=dtype, device=device)
            return cls(None, (values,), inputs, dtype)
        count = len(packed.stored_inputs(inputs))
        planes = tuple(
            torch.empty(count // each.step, outputs, each.words, dtype=torch.int32, device=device)
            for each in packed.planes
        )
        levels = torch.tensor(packed.levels, device=device).float() if packed.levels else None
        bit_numbers = torch.arange(32, dtype=torch.int32, device=device)
        return cls(packed, planes, inputs, dtype, levels, bit_numbers)

    @property
    def outputs(self) -> int:
        return self.planes[0].shape[1]

    @property
    def skipped(self) -> int:
        """How many stored inputs precede the shard's, because it starts inside a block."""
        if self.format is None:
            return 0
        return self.inputs.start - self.format.stored_inputs(self.inputs).start

    def part(self, first: int, count: int) -> "DeviceMatrix":
        """Returns a view of some consecutive rows."""
        return replace(self, planes=tuple(each[:, first : first + count] for each in self.planes))

    def split(self, count: int) -> list["DeviceMatrix"]:
        """Returns views of `count` equal parts, such as a stack's experts."""
        size = self.outputs // count
        return [self.part(index * size, size) for index in range(count)]

    def take(self, ids: Tensor) -> "DeviceMatrix":
        """Returns a copy of some rows."""
        planes = (each.index_select(1, ids) if each.shape[2] else each for each in self.planes)
        return replace(self, planes=tuple(planes))

    def put(self, places: Tensor, rows: "DeviceMatrix") -> None:
        for plane, source in zip(self.planes, rows.planes, strict=True):
            if plane.shape[2]:
                plane.index_copy_(1, places, source)

    def fill(self, dtype: str, rows: ByteRows) -> None:
        """Packs whole rows of a checkpoint's matrix, one for each output, on the device."""
        packed, device = self.format, self.planes[0].device
        if packed is None:
            values = _to_floats(dtype, rows, device)
            self.planes[0][0] = values[:, self.inputs.start : self.inputs.stop]
            return
        if KEPT_FORMATS.get(dtype) == packed:
            fields = split_blocks(dtype, torch.from_numpy(rows).to(device))
        else:
            values = _to_floats(dtype, rows, device)
            values = functional.pad(values, (0, -values.shape[1] % packed.group))
            fields = quantize_blocks(values, packed)
        self._fill_planes(packed, fields)

    def unpack(self) -> Tensor:
        """Returns the values, as [outputs, inputs]. It never waits for the device."""
        packed = self.format
        if packed is None:
            return self.planes[0][0]
        codes, high, scales, offsets, factors = (
            self._fields(plane, shape.bits) if shape.bits else plane
            for plane, shape in zip(self.planes, packed.planes, strict=True)
        )
        if packed.high_bits:
            codes |= high << packed.low_bits
        levels = codes - packed.zero if self.levels is None else self.levels[codes]
        if packed.is_mxfp4:  # The exponent 0 stands for 2^-127, which is a subnormal number.
            scales = (scales << 23).clamp(min=1 << 22).view(torch.float32)
        else:
            scales = _group_values(packed, scales - packed.scale_zero, factors[:, ::2])
        values = torch.unflatten(levels, 1, (-1, packed.group)) * scales[..., None]
        if packed.has_offsets:
            values += _group_values(packed, offsets, factors[:, 1::2])[..., None]
        return values.flatten(1).narrow(1, self.skipped, len(self.inputs)).to(self.dtype)

    def multiply(self, x: Tensor) -> Tensor:
        """The reference's matmul. It holds only a chunk of a packed matrix unpacked."""
        x = x.to(self.dtype)  # A router is float32 even where its input is not.
        if self.format is None:
            return functional.linear(x, self.unpack())
        out, step = x.new_empty(len(x), self.outputs), max(1, CHUNK_WEIGHTS // len(self.inputs))
        for first in range(0, self.outputs, step):
            out[:, first : first + step] = functional.linear(x, self.part(first, step).unpack())
        return out

    def _shifts(self, bits: int) -> Tensor:
        assert self.bit_numbers is not None
        return self.bit_numbers[::bits, None]

    def _fields(self, plane: Tensor, bits: int) -> Tensor:
        """Returns a plane's fields, as [rows, fields]."""
        words = plane.transpose(0, 1).contiguous()[:, :, None]
        return (words >> self._shifts(bits)).bitwise_and_((1 << bits) - 1).flatten(1)

    def _fill_planes(self, packed: PackedFormat, fields: BlockFields) -> None:
        codes, stored = fields.codes, packed.stored_inputs(self.inputs)
        high = codes >> packed.low_bits if packed.high_bits else None
        sources = codes & (1 << packed.low_bits) - 1, high, *fields[1:]
        for plane, shape, source in zip(self.planes, packed.planes, sources, strict=True):
            if source is not None:
                first, count = stored.start * shape.fields // shape.step, len(plane) * shape.fields
                held = source.reshape(self.outputs, -1)[:, first : first + count]
                held = functional.pad(held, (0, count - held.shape[1]))
                steps = held.reshape(self.outputs, len(plane), -1, shape.words)
                words = (steps << self._shifts(shape.bits)).sum(2, dtype=torch.int32)
                plane.copy_(words.transpose(0, 1))


def with_columns(
    matrices: Sequence[DeviceMatrix], experts: int = 1
) -> Iterator[tuple[DeviceMatrix, slice]]:
    """Pairs each of some fused matrices with its columns of their result."""
    first = 0
    for matrix in matrices:
        width = matrix.outputs // experts
        yield matrix, slice(first, first + width)
        first += width


def _to_floats(dtype: str, rows: ByteRows, device: torch.device) -> Tensor:
    """Returns the values of a checkpoint's rows. Plain types are not converted."""
    if dtype in DTYPES:
        return torch.from_numpy(rows).view(DTYPES[dtype]).to(device)
    if packed := KEPT_FORMATS.get(dtype):  # The device does this much faster than NumPy.
        numbers, size = encodings.block_size(dtype)
        inputs = range(rows.shape[1] // size * numbers)
        matrix = DeviceMatrix.empty(packed, len(rows), inputs, torch.float32, device)
        matrix.fill(dtype, rows)
        return matrix.unpack()
    return torch.from_numpy(encodings.to_floats(dtype, rows)).to(device)


def _group_values(packed: PackedFormat, fields: Tensor, factors: Tensor) -> Tensor:
    """Returns each group's scale, or its offset, as float32."""
    if not packed.has_factors:
        return _from_float16(fields)
    blocks = torch.unflatten(fields, 1, (-1, FACTOR_STEP // packed.group))
    return (blocks * _from_float16(factors)[..., None]).flatten(1)


def _from_float16(bits: Tensor) -> Tensor:
    return bits.to(torch.int16).view(torch.float16).float()
