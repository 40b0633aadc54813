#include "dispatch.h"

#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace foredraft {

namespace isa {
extern const Kernels portable, avx2, avx512, avx512_bf16, neon;
}

namespace {

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> tables;
#ifdef __x86_64__
  // Older compilers have no name for F16C in __builtin_cpu_supports.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512vnni") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) tables.push_back(&isa::avx512_bf16);
  if (has_avx512) tables.push_back(&isa::avx512);
  if (has_avx2) tables.push_back(&isa::avx2);
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables.push_back(&isa::neon);
#elif defined(__APPLE__)
  tables.push_back(&isa::neon);  // Every Apple silicon Mac has the dot product.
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
