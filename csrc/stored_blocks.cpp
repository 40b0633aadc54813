// Each reader is given a file's block, or a superblock and the index `b` of a block within it. Its
// comment lists the stored fields, each with its size in bytes.
#include "stored_blocks.h"

#include <algorithm>

#include "bit_packing.h"
#include "device.h"

namespace foredraft {

namespace {

using Stored = const uint8_t* __restrict;
using Block = QuantizedBlock& __restrict;

// Adds `Size` bits of each of `Count` bytes, from bit `shift` on, to the quants at bit `place`.
template <int Size, int Count = kBlockSize>
FOREDRAFT_INLINE void add_bits(const uint8_t* bytes, int shift, int place, uint8_t* quants) {
  constexpr uint64_t kMask = ((1 << Size) - 1) * 0x0101010101010101ull;
  for (int i = 0; i < Count; i += 8) {
    store(quants + i, load<uint64_t>(quants + i) | (load<uint64_t>(bytes + i) >> shift & kMask)
                                                       << place);
  }
}

// The low nibbles are inputs 0 to 15.
FOREDRAFT_INLINE void add_nibbles(Stored bytes, Block out) {
  add_bits<4, 16>(bytes, 0, 0, out.quants);
  add_bits<4, 16>(bytes, 4, 0, out.quants + 16);
}

// Turns bit i of a byte into the lowest bit of byte i.
FOREDRAFT_INLINE uint64_t spread_bits(uint8_t bits) {
  const uint64_t isolated = bits * 0x0101010101010101ull & 0x8040201008040201ull;
  return (isolated + 0x7F7F7F7F7F7F7F7Full) >> 7 & 0x0101010101010101ull;
}

FOREDRAFT_INLINE int nibble(const uint8_t* bytes, int index) {
  return bytes[index / 2] >> index % 2 * 4 & 15;
}

// Scale 2, signed quants 32.
FOREDRAFT_INLINE void read_q8_0(Stored in, Block out) {
  out.halves[0] = load<Half>(in);
  for (int i = 0; i < kBlockSize; ++i) out.quants[i] = in[2 + i] ^ 0x80;
}

// Scale 2, any offset 2, any fifth bits 4, nibbles 16.
template <Format kFormat>
FOREDRAFT_INLINE void read_plain_block(Stored in, Block out) {
  for (int i = 0; i < half_count(kFormat); ++i, in += 2) out.halves[i] = load<Half>(in);
  if constexpr (traits(kFormat).bits == 5) {
    for (int i = 0; i < 4; ++i) store(out.quants + 8 * i, spread_bits(*in++) << 4);
  }
  add_nibbles(in, out);
}

// Exponent 1, nibbles 16.
FOREDRAFT_INLINE void read_mxfp4(Stored in, Block out) {
  out.multipliers[0] = int8_t(in[0]);
  add_nibbles(in + 1, out);
}

// Multipliers 16, quants 64, scale 2, offset 2. The K types subtract their offsets.
FOREDRAFT_INLINE void read_q2_k(Stored in, int b, Block out) {
  for (int part = 0; part < 2; ++part) {
    out.halves[part] = load<Half>(in + 80 + 2 * part);
    out.multipliers[part] = in[2 * b + part] & 15;
    out.multipliers[2 + part] = -(in[2 * b + part] >> 4);
  }
  add_bits<2>(in + 16 + b / 4 * 32, b % 4 * 2, 0, out.quants);
}

// High bits 32, low bits 64, the multipliers' low bits 8, their high bits 4, scale 2.
FOREDRAFT_INLINE void read_q3_k(Stored in, int b, Block out) {
  out.halves[0] = load<Half>(in + 108);
  for (int i = 2 * b; i < 2 * b + 2; ++i) {
    const int low = in[96 + i % 8] >> i / 8 * 4 & 15, high = in[104 + i % 4] >> i / 4 * 2 & 3;
    out.multipliers[i % 2] = (low | high << 4) - 32;
  }
  add_bits<2>(in + 32 + b / 4 * 32, b % 4 * 2, 0, out.quants);
  add_bits<1>(in, b, 2, out.quants);
}

// Scale 2, offset 2, multipliers of six bits 12, any fifth bits 32, nibbles 128.
template <int Bits>
FOREDRAFT_INLINE void read_q4_k_or_q5_k(Stored in, int b, Block out) {
  for (int which = 0; which < 2; ++which) {
    out.halves[which] = load<Half>(in + 2 * which);
    const int first = in[4 + 4 * which + b % 4], low = in[12 + b % 4] >> 4 * which & 15;
    const int multiplier = b < 4 ? first & 63 : low | first >> 6 << 4;
    out.multipliers[which] = which ? -multiplier : multiplier;
  }
  if (Bits == 5) add_bits<1>(in + 16, b, 4, out.quants);
  add_bits<4>(in + (Bits == 5 ? 48 : 16) + b / 2 * 32, b % 2 * 4, 0, out.quants);
}

// Low bits 128, high bits 64, multipliers 16, scale 2.
FOREDRAFT_INLINE void read_q6_k(Stored in, int b, Block out) {
  out.halves[0] = load<Half>(in + 208);
  store(out.multipliers, load<uint16_t>(in + 192 + 2 * b));
  add_bits<4>(in + b / 4 * 64 + b % 2 * 32, b % 4 / 2 * 4, 0, out.quants);
  add_bits<2>(in + 128 + b / 4 * 32, b % 4 * 2, 4, out.quants);
}

// Scale 2, the multipliers' high bits 2, their low bits 4, nibbles 128.
FOREDRAFT_INLINE void read_iq4_xs(Stored in, int b, Block out) {
  out.halves[0] = load<Half>(in);
  out.multipliers[0] = (nibble(in + 4, b) | (load<uint16_t>(in + 2) >> 2 * b & 3) << 4) - 32;
  add_nibbles(in + 8 + 16 * b, out);
}

// In the types with a codebook, eight inputs make a group, and a group has a byte of signs. A
// quant's top bit is its sign, and its other bits are its rank.
template <int Bits>
FOREDRAFT_INLINE void set_group(uint64_t ranks, uint8_t signs, int group, Block out) {
  store(out.quants + 8 * group, ranks | spread_bits(signs) << (Bits - 1));
}

FOREDRAFT_INLINE uint64_t vector_of_8(Stored ranks, int index) {
  return load<uint64_t>(ranks + 8 * index);
}

FOREDRAFT_INLINE uint64_t vectors_of_4(Stored ranks, int first, int second) {
  return load<uint32_t>(ranks + 4 * first) | uint64_t(load<uint32_t>(ranks + 4 * second)) << 32;
}

// Some types store seven signs. The eighth makes the number of negative weights even.
FOREDRAFT_INLINE uint8_t with_parity(uint32_t seven) {
  return uint8_t((seven & 127) | __builtin_parity(seven & 127) << 7);
}

// Scale 2, indices 64, and a word for each block with four times seven signs and the multiplier.
FOREDRAFT_INLINE void read_iq3_xxs(Stored in, int b, Stored ranks, Block out) {
  const uint32_t word = load<uint32_t>(in + 66 + 4 * b);
  out.halves[0] = load<Half>(in);
  out.multipliers[0] = 2 * (word >> 28) + 1;
  for (int group = 0; group < 4; ++group) {
    const uint8_t* pair = in + 2 + 8 * b + 2 * group;
    set_group<4>(vectors_of_4(ranks, pair[0], pair[1]), with_parity(word >> 7 * group), group, out);
  }
}

// Scale 2, the indices' low bits 64, their ninth bits 8, signs 32, multipliers 4.
FOREDRAFT_INLINE void read_iq3_s(Stored in, int b, Stored ranks, Block out) {
  out.halves[0] = load<Half>(in);
  out.multipliers[0] = 2 * nibble(in + 106, b) + 1;
  const auto index = [&](int i) { return in[2 + 8 * b + i] | (in[66 + b] >> i & 1) << 8; };
  for (int group = 0; group < 4; ++group) {
    set_group<4>(vectors_of_4(ranks, index(2 * group), index(2 * group + 1)),
                 in[74 + 4 * b + group], group, out);
  }
}

// Scale 2, and for each block its indices 4 and a word like IQ3_XXS's.
FOREDRAFT_INLINE void read_iq2_xxs(Stored in, int b, Stored ranks, Block out) {
  const uint32_t word = load<uint32_t>(in + 6 + 8 * b);
  out.halves[0] = load<Half>(in);
  out.multipliers[0] = out.multipliers[1] = 2 * (word >> 28) + 1;
  for (int group = 0; group < 4; ++group) {
    set_group<3>(vector_of_8(ranks, in[2 + 8 * b + group]), with_parity(word >> 7 * group), group,
                 out);
  }
}

// Scale 2, nine bits of index and seven signs for each group 64, multipliers 8.
FOREDRAFT_INLINE void read_iq2_xs(Stored in, int b, Stored ranks, Block out) {
  out.halves[0] = load<Half>(in);
  for (int part = 0; part < 2; ++part) out.multipliers[part] = 2 * nibble(in + 66 + b, part) + 1;
  for (int group = 0; group < 4; ++group) {
    const uint16_t word = load<uint16_t>(in + 2 + 8 * b + 2 * group);
    set_group<3>(vector_of_8(ranks, word & 511), with_parity(word >> 9), group, out);
  }
}

// Scale 2, the indices' low bits 32, signs 32, their high bits 8, multipliers 8.
FOREDRAFT_INLINE void read_iq2_s(Stored in, int b, Stored ranks, Block out) {
  out.halves[0] = load<Half>(in);
  for (int part = 0; part < 2; ++part) out.multipliers[part] = 2 * nibble(in + 74 + b, part) + 1;
  for (int group = 0; group < 4; ++group) {
    const int index = in[2 + 4 * b + group] | (in[66 + b] >> 2 * group & 3) << 8;
    set_group<3>(vector_of_8(ranks, index), in[34 + 4 * b + group], group, out);
  }
}

// Scale 2, the indices' low bits 32, and 16 bits for each block: the indices' high bits, the
// multiplier, and a sign. In IQ1 the sign is that of 1/8, which is added to each weight.
FOREDRAFT_INLINE void read_iq1_s(Stored in, int b, Stored ranks, Block out) {
  const uint16_t word = load<uint16_t>(in + 34 + 2 * b);
  out.halves[0] = load<Half>(in);
  out.multipliers[0] = out.multipliers[1] = 2 * (word >> 12 & 7) + 1;
  for (int group = 0; group < 4; ++group) {
    const int index = in[2 + 4 * b + group] | (word >> 3 * group & 7) << 8;
    set_group<3>(vector_of_8(ranks, index), word >> 15 ? 255 : 0, group, out);
  }
}

// The indices' low bits 32, their high bits and a sign for each group 16, and four times 16 bits,
// each with four multipliers and a quarter of the scale.
FOREDRAFT_INLINE void read_iq1_m(Stored in, int b, Stored ranks, Block out) {
  for (int i = 0; i < 4; ++i) out.halves[0] |= in[49 + 2 * i] >> 4 << 4 * i;
  for (int i = 2 * b; i < 2 * b + 2; ++i) {
    out.multipliers[i % 2] = 2 * (load<uint16_t>(in + 48 + i / 4 * 2) >> i % 4 * 3 & 7) + 1;
  }
  for (int group = 0; group < 4; ++group) {
    const int high = nibble(in + 32, 4 * b + group);
    set_group<3>(vector_of_8(ranks, in[4 * b + group] | (high & 7) << 8), high >> 3 ? 255 : 0,
                 group, out);
  }
}

// A ternary weight is quant * scale - scale.
FOREDRAFT_INLINE void set_ternary_scale(Stored scale, Block out) {
  out.halves[0] = out.halves[1] = load<Half>(scale);
  out.multipliers[0] = out.multipliers[1] = 1;
  out.multipliers[2] = out.multipliers[3] = -1;
}

// Runs of 32, 16 and 4 bytes, scale 2. Each byte is a fraction of 256, whose digits in base 3 are
// quants. A run gives the first digits of all its bytes, then the second ones, up to the fifth.
FOREDRAFT_INLINE void read_tq1_0(Stored in, int b, Block out) {
  constexpr uint8_t kPowers[] = {1, 3, 9, 27, 81};
  set_ternary_scale(in + 52, out);
  for (int i = 0, at = b * kBlockSize; i < kBlockSize; ++i, ++at) {
    const int start = at < 160 ? 0 : at < 240 ? 32 : 48, run = at < 160 ? 32 : at < 240 ? 16 : 4;
    const int index = at - 5 * start;
    out.quants[i] = uint8_t(in[start + index % run] * kPowers[index / run]) * 3 >> 8;
  }
}

// Quants 64, scale 2.
FOREDRAFT_INLINE void read_tq2_0(Stored in, int b, Block out) {
  set_ternary_scale(in + 64, out);
  add_bits<2>(in + b / 4 * 32, b % 4 * 2, 0, out.quants);
}

template <Format kFormat>
FOREDRAFT_INLINE void read(Stored in, [[maybe_unused]] int b, [[maybe_unused]] Stored ranks,
                           Block out) {
  if constexpr (kFormat == Format::Int8)
    read_q8_0(in, out);
  else if constexpr (kFormat == Format::MXFP4)
    read_mxfp4(in, out);
  else if constexpr (kFormat == Format::Q2_K)
    read_q2_k(in, b, out);
  else if constexpr (kFormat == Format::Q3_K)
    read_q3_k(in, b, out);
  else if constexpr (kFormat == Format::Q4_K)
    read_q4_k_or_q5_k<4>(in, b, out);
  else if constexpr (kFormat == Format::Q5_K)
    read_q4_k_or_q5_k<5>(in, b, out);
  else if constexpr (kFormat == Format::Q6_K)
    read_q6_k(in, b, out);
  else if constexpr (kFormat == Format::IQ4_XS)
    read_iq4_xs(in, b, out);
  else if constexpr (kFormat == Format::IQ3_XXS)
    read_iq3_xxs(in, b, ranks, out);
  else if constexpr (kFormat == Format::IQ3_S)
    read_iq3_s(in, b, ranks, out);
  else if constexpr (kFormat == Format::IQ2_XXS)
    read_iq2_xxs(in, b, ranks, out);
  else if constexpr (kFormat == Format::IQ2_XS)
    read_iq2_xs(in, b, ranks, out);
  else if constexpr (kFormat == Format::IQ2_S)
    read_iq2_s(in, b, ranks, out);
  else if constexpr (kFormat == Format::IQ1_S)
    read_iq1_s(in, b, ranks, out);
  else if constexpr (kFormat == Format::IQ1_M)
    read_iq1_m(in, b, ranks, out);
  else if constexpr (kFormat == Format::TQ1_0)
    read_tq1_0(in, b, out);
  else if constexpr (kFormat == Format::TQ2_0)
    read_tq2_0(in, b, out);
  else {
    static_assert(traits(kFormat).scales == Scales::Block, "this format lacks a reader");
    read_plain_block<kFormat>(in, out);
  }
}

template <Format kFormat>
void pack_row(const uint8_t* row, const uint8_t* ranks, int blocks, const BlockPtr panel,
              int output) {
  constexpr int kBlocks = blocks_per_scale(kFormat);
  for (int first = 0; first < blocks; first += kBlocks, row += traits(kFormat).stored_bytes) {
    FOREDRAFT_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      QuantizedBlock block{};
      read<kFormat>(row, b, ranks, block);
      if (has_superblocks(kFormat) && traits(kFormat).has_offset &&
          (block.halves[0] & 0x7FFF) == 0) {
        // The matmul divides by this scale, so a zero moves into the multipliers.
        block.halves[0] = 0x3C00;  // This is 1.
        std::fill_n(block.multipliers, parts_per_block(kFormat), 0);
      }
      block.write<kFormat>(block_at(kFormat, panel, first + b), output);
    }
  }
}

size_t codebook_size(Format format) {
  switch (format) {
    case Format::IQ3_XXS:
      return 256 * 4;
    case Format::IQ3_S:
      return 512 * 4;
    case Format::IQ2_XXS:
      return 256 * 8;
    case Format::IQ2_XS:
      return 512 * 8;
    case Format::IQ2_S:
      return 1024 * 8;
    case Format::IQ1_S:
    case Format::IQ1_M:
      return 2048 * 8;
    default:
      return 0;
  }
}

}  // namespace

void check_codebook(Format format, const Codebook& codebook) {
  const auto fits = [&](uint8_t rank) { return rank < 1 << (traits(format).bits - 1); };
  require(codebook.size == codebook_size(format) &&
              std::all_of(codebook.ranks, codebook.ranks + codebook.size, fits),
          "the codebook does not suit the format");
}

void pack_stored_blocks(Format format, const uint8_t* row, const Codebook& codebook, int blocks,
                        const BlockPtr& panel, int output) {
  unrolled<int(Format::Count)>([&](auto index) {
    constexpr Format kFormat = Format(index.value);
    if constexpr (is_quantized(kFormat)) {
      if (format == kFormat) pack_row<kFormat>(row, codebook.ranks, blocks, panel, output);
    }
  });
}

}  // namespace foredraft
