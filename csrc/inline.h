// Unaligned loads and stores, and the means to unroll inner loops.
#pragma once

#include <utility>

#define FOREDRAFT_INLINE inline __attribute__((always_inline))
#define FOREDRAFT_INLINE_LAMBDA __attribute__((always_inline))
#define FOREDRAFT_UNROLL _Pragma("GCC unroll 32")

namespace foredraft {
namespace {

template <class T>
FOREDRAFT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FOREDRAFT_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Stands for a value where a template argument is needed.
template <auto Value>
struct Constant {
  static constexpr auto value = Value;
};

template <class Visit, int... Indices>
FOREDRAFT_INLINE void visit_each([[maybe_unused]] const Visit& visit,
                                 std::integer_sequence<int, Indices...>) {
  (visit(Constant<Indices>{}), ...);
}

// Calls visit(Constant<i>{}) for each i below Count.
template <int Count, class Visit>
FOREDRAFT_INLINE void unrolled(const Visit& visit) {
  visit_each(visit, std::make_integer_sequence<int, Count>{});
}

}  // namespace
}  // namespace foredraft
