#include "dispatch.h"

#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace foredraft {

namespace isa {
extern const Kernels portable, avx2, avx_vnni, avx512_bw, avx512, avx512_bf16, neon;
}

namespace {

#ifdef __x86_64__
// Older compilers have no names for F16C and AVX-VNNI in __builtin_cpu_supports.
[[maybe_unused]] bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

[[maybe_unused]] bool has_avx_vnni() {
  constexpr unsigned kAvxVnniBit = 1 << 4;
  [[maybe_unused]] unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit);
}

[[maybe_unused]] bool has_avx512_bw() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

[[maybe_unused]] bool has_avx512() {
  return has_avx512_bw() && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__linux__)
[[maybe_unused]] bool has_neon() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#else
// Every Apple silicon Mac has the dot product.
[[maybe_unused]] bool has_neon() { return true; }
#endif

// The fastest comes first. CMake says which were built.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> tables;
#ifdef BUILT_AVX512_BF16
  if (has_avx512() && __builtin_cpu_supports("avx512bf16")) tables.push_back(&isa::avx512_bf16);
#endif
#ifdef BUILT_AVX512
  if (has_avx512()) tables.push_back(&isa::avx512);
#endif
#ifdef BUILT_AVX_VNNI
  if (has_avx_vnni()) tables.push_back(&isa::avx_vnni);
#endif
#ifdef BUILT_AVX512_BW
  if (has_avx512_bw()) tables.push_back(&isa::avx512_bw);
#endif
#ifdef BUILT_AVX2
  if (has_avx2()) tables.push_back(&isa::avx2);
#endif
#ifdef BUILT_NEON
  if (has_neon()) tables.push_back(&isa::neon);
#endif
  tables.push_back(&isa::portable);
  return tables;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* table : supported()) names.push_back(table->name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const Kernels* table : supported()) {
    if (instruction_set == table->name) return *table;
  }
  throw std::invalid_argument("this processor lacks the instruction set " + instruction_set);
}

}  // namespace foredraft
