// Moves one output's weights into and out of a panel. layout.h describes the layout.
#pragma once

#include "float_block.h"

namespace foredraft {
namespace {

// One output's weights for one block of inputs, before they are interleaved with other outputs.
template <Format kFormat>
struct EncodedBlock {
  static constexpr int kInterleave = traits(kFormat).interleave;
  static constexpr int kLines = weight_bytes(kFormat) / kInterleave;

  Half scales[2];  // The scale and the offset, where the format has them.
  uint8_t bytes[weight_bytes(kFormat)];

  FOREDRAFT_INLINE void scatter(const BlockPtr& block, int output) const {
    for (int i = 0; i < scale_count(kFormat); ++i)
      block.scales[i * kPanelWidth + output] = scales[i];
    for (int line = 0; line < kLines; ++line) {
      __builtin_memcpy(weights_at(kFormat, block, line, output), bytes + line * kInterleave,
                       kInterleave);
    }
  }

  FOREDRAFT_INLINE void gather(const BlockPtr& block, int output) {
    for (int i = 0; i < scale_count(kFormat); ++i)
      scales[i] = block.scales[i * kPanelWidth + output];
    for (int line = 0; line < kLines; ++line) {
      __builtin_memcpy(bytes + line * kInterleave, weights_at(kFormat, block, line, output),
                       kInterleave);
    }
  }
};

// A format's conversions. There is no default, so each format must specialise this with:
//   decode       Turns an EncodedBlock into kBlockSize floats.
//   encode       Turns floats into an EncodedBlock. Needed if the format's traits say from_floats.
//   from_stored  Turns a byte of quants from a file into ours. Needed if the format is quantized.
template <Format kFormat>
struct Codec;

template <Format kFormat>
struct FloatCodec {
  static FOREDRAFT_INLINE void encode(const FloatBlock& values, EncodedBlock<kFormat>& out) {
    values.write<kFormat>(out.bytes);
  }
  static FOREDRAFT_INLINE void decode(const EncodedBlock<kFormat>& block, float* out) {
    const FloatBlock values = FloatBlock::read<kFormat>(block.bytes, kBlockSize);
    values.write<Format::F32>(out);
  }
};

template <>
struct Codec<Format::F32> : FloatCodec<Format::F32> {};

template <>
struct Codec<Format::F16> : FloatCodec<Format::F16> {};

template <>
struct Codec<Format::BF16> : FloatCodec<Format::BF16> {};

template <>
struct Codec<Format::Int8> {
  static constexpr int kZeroPoint = traits(Format::Int8).zero_point;

  static FOREDRAFT_INLINE void encode(const FloatBlock& values, EncodedBlock<Format::Int8>& out) {
    int8_t quants[kBlockSize];
    out.scales[0] = to_half(values.quantize_int8(quants));
    for (int i = 0; i < kBlockSize; ++i) out.bytes[i] = uint8_t(quants[i] + kZeroPoint);
  }
  static FOREDRAFT_INLINE void decode(const EncodedBlock<Format::Int8>& block, float* out) {
    const float scale = from_half(block.scales[0]);
    for (int i = 0; i < kBlockSize; ++i) out[i] = float(block.bytes[i] - kZeroPoint) * scale;
  }
  // GGUF's Q8_0 has signed quants.
  static FOREDRAFT_INLINE uint8_t from_stored(uint8_t byte) { return uint8_t(byte + kZeroPoint); }
};

FOREDRAFT_INLINE void decode_nibbles(const uint8_t* bytes, float scale, float offset, float* out) {
  for (int i = 0; i < kBlockSize / 2; ++i) {
    out[i] = float(bytes[i] % 16) * scale + offset;
    out[i + kBlockSize / 2] = float(bytes[i] / 16) * scale + offset;
  }
}

template <>
struct Codec<Format::Int4> {
  static constexpr int kZeroPoint = traits(Format::Int4).zero_point;

  static FOREDRAFT_INLINE void encode(const FloatBlock& values, EncodedBlock<Format::Int4>& out) {
    int8_t quants[kBlockSize];
    out.scales[0] = to_half(values.quantize_int4(quants));
    for (int i = 0; i < kBlockSize / 2; ++i) {
      const int low = quants[i] + kZeroPoint, high = quants[i + kBlockSize / 2] + kZeroPoint;
      out.bytes[i] = uint8_t(low + high * 16);
    }
  }
  static FOREDRAFT_INLINE void decode(const EncodedBlock<Format::Int4>& block, float* out) {
    const float scale = from_half(block.scales[0]);
    decode_nibbles(block.bytes, scale, -kZeroPoint * scale, out);
  }
  static FOREDRAFT_INLINE uint8_t from_stored(uint8_t byte) { return byte; }
};

template <>
struct Codec<Format::Int4Offset> {
  static FOREDRAFT_INLINE void decode(const EncodedBlock<Format::Int4Offset>& block, float* out) {
    decode_nibbles(block.bytes, from_half(block.scales[0]), from_half(block.scales[1]), out);
  }
  static FOREDRAFT_INLINE uint8_t from_stored(uint8_t byte) { return byte; }
};

template <Format kFrom, Format kTo>
void pack_row_for(const uint8_t* row, int inputs, BlockPtr block, int output) {
  for (int first = 0; first < inputs; first += kBlockSize) {
    EncodedBlock<kTo> encoded;
    if constexpr (traits(kFrom).is_quantized) {
      constexpr size_t kScaleBytes = scale_count(kFrom) * sizeof(Half);
      __builtin_memcpy(encoded.scales, row, kScaleBytes);
      for (int i = 0; i < weight_bytes(kFrom); ++i) {
        encoded.bytes[i] = Codec<kTo>::from_stored(row[kScaleBytes + i]);
      }
    } else {
      Codec<kTo>::encode(FloatBlock::read<kFrom>(row, inputs - first), encoded);
    }
    encoded.scatter(block, output);
    row += stored_block_bytes(kFrom);
    block = advance(kTo, block, 1);
  }
}

void pack_row(Format from, const uint8_t* row, int inputs, Format to, BlockPtr panel, int output) {
  with_format(from, [&](auto source) {
    with_format(to, [&](auto target) {
      constexpr Format kFrom = decltype(source)::value, kTo = decltype(target)::value;
      if constexpr (can_pack(kFrom, kTo)) {
        pack_row_for<kFrom, kTo>(row, inputs, panel, output);
      } else {
        __builtin_trap();  // Matrix::fill has refused these formats.
      }
    });
  });
}

void copy_row(Format format, BlockPtr from, int from_output, int blocks, BlockPtr to,
              int to_output) {
  with_format(format, [&](auto fixed) {
    for (int block = 0; block < blocks; ++block) {
      EncodedBlock<fixed.value> encoded;
      encoded.gather(advance(fixed.value, from, block), from_output);
      encoded.scatter(advance(fixed.value, to, block), to_output);
    }
  });
}

void unpack_row(Format from, BlockPtr block, int output, int inputs, float* row) {
  with_format(from, [&](auto format) {
    for (int first = 0; first < inputs; first += kBlockSize) {
      EncodedBlock<format.value> encoded;
      encoded.gather(block, output);
      Codec<format.value>::decode(encoded, row + first);
      block = advance(format.value, block, 1);
    }
  });
}

}  // namespace
}  // namespace foredraft
