// The weight formats, and the one table that describes them.
//
// Each format holds the weights of one of GGUF's tensor types exactly. The kernels are generated
// from a format's traits. So a new type needs only a row here, and a reader in stored_blocks.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "inline.h"

namespace foredraft {

using Half = uint16_t;  // The bits of an IEEE 16-bit float.

// Every format stores a row of weights in blocks of this many consecutive inputs.
constexpr int kBlockSize = 32;
constexpr int kSuperblockBlocks = 8;

// clang-format off
enum class Format {
  F32, F16, BF16, Int8, Int4, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
  IQ4_XS, IQ3_XXS, IQ3_S, IQ2_XXS, IQ2_XS, IQ2_S, IQ1_S, IQ1_M, TQ1_0, TQ2_0, Count
};
// clang-format on

// A quantized format stores each weight as a small unsigned integer, its quant:
//
//   weight = (level * scale + offset) * unit
//
// The level is quant - zero_point, or levels[quant] in a format that has such a table. Scales, and
// offsets where there are any, are stored in one of these ways.
enum class Scales {
  None,
  Block,     // A 16-bit float for each block.
  Exponent,  // A byte e for each block, which stands for 2^(e - 127).
  Super32,   // A 16-bit float for each superblock, times a signed byte for each block.
  Super16,   // The same, with a signed byte for each half of a block.
};

struct Levels {
  int count;
  int8_t values[16];
};

// clang-format off
constexpr Levels kIq4Levels{16, {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1, 13, 25, 38, 53, 69, 89, 113}};
constexpr Levels kFp4Levels{16, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
constexpr Levels kIq3XxsLevels{16, {4, 12, 20, 28, 36, 44, 52, 62,
                                    -4, -12, -20, -28, -36, -44, -52, -62}};
constexpr Levels kIq3SLevels{16, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
constexpr Levels kIq2Levels{7, {8, 25, 43, 0, -8, -25, -43}};
constexpr Levels kIq1Levels{7, {-7, 1, 9, 0, -9, -1, 7}};
// clang-format on

struct FormatTraits {
  Format format;
  const char* name;         // The enumerator's name in Python.
  const char* stored_type;  // The GGUF tensor type whose rows can be packed without rounding.
  int stored_bytes;         // The size in a file of one block, or of one superblock if it has them.
  int bits;                 // The size of one float or quant.
  Scales scales = Scales::None;
  bool has_offset = false;
  // Processors multiply unsigned bytes by signed ones, so this is also added to a table's levels.
  int zero_point = 0;
  Levels levels = {};
  float unit = 1;  // A power of two, so that multiplying by it is exact.
};

// clang-format off
constexpr FormatTraits kFormats[] = {
    //                           stored     stored                        has    zero
    // format         name       type       bytes bits scales             offset point levels, unit
    {Format::F32,     "f32",     "f32",     128,  32},
    {Format::F16,     "f16",     "f16",     64,   16},
    {Format::BF16,    "bf16",    "bf16",    64,   16},
    {Format::Int8,    "int8",    "q8_0",    34,   8,   Scales::Block,     false, 128},
    {Format::Int4,    "int4",    "q4_0",    18,   4,   Scales::Block,     false, 8},
    {Format::Q4_1,    "q4_1",    "q4_1",    20,   4,   Scales::Block,     true},
    {Format::Q5_0,    "q5_0",    "q5_0",    22,   5,   Scales::Block,     false, 16},
    {Format::Q5_1,    "q5_1",    "q5_1",    24,   5,   Scales::Block,     true},
    {Format::IQ4_NL,  "iq4_nl",  "iq4_nl",  18,   4,   Scales::Block,     false, 128, kIq4Levels},
    {Format::MXFP4,   "mxfp4",   "mxfp4",   17,   4,   Scales::Exponent,  false, 12,  kFp4Levels, .5},
    {Format::Q2_K,    "q2_k",    "q2_k",    84,   2,   Scales::Super16,   true},
    {Format::Q3_K,    "q3_k",    "q3_k",    110,  3,   Scales::Super16,   false, 4},
    {Format::Q4_K,    "q4_k",    "q4_k",    144,  4,   Scales::Super32,   true},
    {Format::Q5_K,    "q5_k",    "q5_k",    176,  5,   Scales::Super32,   true},
    {Format::Q6_K,    "q6_k",    "q6_k",    210,  6,   Scales::Super16,   false, 32},
    {Format::IQ4_XS,  "iq4_xs",  "iq4_xs",  136,  4,   Scales::Super32,   false, 128, kIq4Levels},
    {Format::IQ3_XXS, "iq3_xxs", "iq3_xxs", 98,   4,   Scales::Super32,   false, 128, kIq3XxsLevels, .25},
    {Format::IQ3_S,   "iq3_s",   "iq3_s",   110,  4,   Scales::Super32,   false, 128, kIq3SLevels},
    {Format::IQ2_XXS, "iq2_xxs", "iq2_xxs", 66,   3,   Scales::Super16,   false, 43,  kIq2Levels, .125},
    {Format::IQ2_XS,  "iq2_xs",  "iq2_xs",  74,   3,   Scales::Super16,   false, 43,  kIq2Levels, .125},
    {Format::IQ2_S,   "iq2_s",   "iq2_s",   82,   3,   Scales::Super16,   false, 43,  kIq2Levels, .125},
    {Format::IQ1_S,   "iq1_s",   "iq1_s",   50,   3,   Scales::Super16,   false, 43,  kIq1Levels, .125},
    {Format::IQ1_M,   "iq1_m",   "iq1_m",   56,   3,   Scales::Super16,   false, 43,  kIq1Levels, .125},
    {Format::TQ1_0,   "tq1_0",   "tq1_0",   54,   2,   Scales::Super16,   true},
    {Format::TQ2_0,   "tq2_0",   "tq2_0",   66,   2,   Scales::Super16,   true},
};
// clang-format on

// Functions in the headers that kernels include are static or always inlined. Otherwise the linker
// could keep a copy that was compiled for AVX-512, and use it in code that must run on every
// processor.
static constexpr bool has_every_format_in_order() {
  int index = 0;
  for (const FormatTraits& row : kFormats) {
    if (row.format != Format(index++)) return false;
  }
  return Format(index) == Format::Count;
}
static_assert(has_every_format_in_order(), "kFormats needs one row for each Format, in order");

static constexpr const FormatTraits& traits(Format format) { return kFormats[int(format)]; }

static constexpr bool is_quantized(Format format) { return traits(format).scales != Scales::None; }

static constexpr bool has_levels(Format format) { return traits(format).levels.count > 0; }

static constexpr bool has_superblocks(Format format) {
  return traits(format).scales == Scales::Super32 || traits(format).scales == Scales::Super16;
}

// The blocks that share a 16-bit scale. A file stores them together.
static constexpr int blocks_per_scale(Format format) {
  return has_superblocks(format) ? kSuperblockBlocks : 1;
}

// The equal parts of a block that have a scale of their own.
static constexpr int parts_per_block(Format format) {
  return traits(format).scales == Scales::Super16 ? 2 : 1;
}

// The 16-bit floats of a block or a superblock: the scale, then any offset.
static constexpr int half_count(Format format) {
  const bool has_halves = traits(format).scales == Scales::Block || has_superblocks(format);
  return has_halves ? 1 + traits(format).has_offset : 0;
}

// The bytes of a block that multiply those: each part's for the scale, then each part's for any
// offset. An exponent is stored as one of these.
static constexpr int multiplier_count(Format format) {
  if (!has_superblocks(format)) return traits(format).scales == Scales::Exponent;
  return parts_per_block(format) * half_count(format);
}

// The size of a block's floats or quants, without the scales.
static constexpr int weight_bytes(Format format) { return kBlockSize * traits(format).bits / 8; }

// Formats that differ only in their levels and their unit share the kernels of the first of them.
static constexpr Format kernel_format(Format format) {
  const FormatTraits& own = traits(format);
  for (const FormatTraits& other : kFormats) {
    if (is_quantized(format) && other.bits == own.bits && other.scales == own.scales &&
        other.has_offset == own.has_offset && other.zero_point == own.zero_point &&
        other.levels.count == own.levels.count) {
      return other.format;
    }
  }
  return format;
}

// Whether rows stored in the format `from` can fill a matrix of the format `to`. Quantized rows are
// never quantized a second time.
static constexpr bool can_pack(Format from, Format to) {
  if (is_quantized(from)) return from == to;
  return !is_quantized(to) || to == Format::Int8 || to == Format::Int4;
}

static constexpr uint64_t formats_sharing_kernels_of(Format format) {
  uint64_t set = 0;
  for (const FormatTraits& each : kFormats) {
    set |= uint64_t(kernel_format(each.format) == format) << int(each.format);
  }
  return set;
}

// Calls visit(Constant<kernel_format(format)>{}), which turns a run-time format into a template
// argument. This compiles `visit` for every such format, so one that lacks a kernel fails the
// build.
template <int Index = int(Format::Count) - 1, class Visit>
static FOREDRAFT_INLINE auto with_format(Format format, Visit visit) {
  constexpr uint64_t kSharing = formats_sharing_kernels_of(Format(Index));
  if constexpr (Index == 0) {
    return visit(Constant<Format(0)>{});
  } else {
    if constexpr (kSharing != 0) {
      if (kSharing >> int(format) & 1) return visit(Constant<Format(Index)>{});
    }
    return with_format<Index - 1>(format, visit);
  }
}

}  // namespace foredraft
