cmake_minimum_required(VERSION 3.21)
project(foredraft LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

# pip unpacks the sources and nanobind in new temporary folders for every build, and ccache misses
# when a path differs. So nanobind is copied into the build folder, and ccache makes every path
# under the source folder relative. Pass -DCMAKE_CXX_COMPILER_LAUNCHER= to build without ccache.
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE installed_nanobind OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET installed_nanobind PARENT_PATH installed_nanobind)
file(COPY "${installed_nanobind}/" DESTINATION nanobind NO_SOURCE_PERMISSIONS)
set(nanobind_DIR "${CMAKE_CURRENT_BINARY_DIR}/nanobind/cmake")
find_package(nanobind CONFIG REQUIRED)

find_program(ccache_program ccache NO_CACHE)
if(ccache_program AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
    "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${ccache_program}")
endif()

# The compiler must not fuse multiplies and adds by itself. It may fuse them in a loop's body and
# not in its tail, and a row's result would then depend on its place in the batch.
set(common_options -ffp-contract=off -fno-math-errno -Wall -Wextra)

nanobind_add_module(_native NOMINSIZE
  csrc/batch.cpp csrc/bindings.cpp csrc/dispatch.cpp csrc/program.cpp csrc/sampler.cpp
  csrc/state_walk.cpp csrc/stored_blocks.cpp csrc/thread_pool.cpp
  csrc/ops/attention.cpp csrc/ops/drafting.cpp csrc/ops/experts.cpp csrc/ops/recurrent.cpp)
target_compile_options(_native PRIVATE ${common_options})
target_link_libraries(_native PRIVATE Threads::Threads)

set(FOREDRAFT_ONLY "" CACHE STRING "The instruction sets to build besides portable. Empty means all.")

# Compiles all the kernels for one instruction set. Further arguments are compiler options.
function(add_instruction_set name source)
  if(FOREDRAFT_ONLY AND NOT name IN_LIST FOREDRAFT_ONLY AND NOT name STREQUAL "portable")
    return()
  endif()
  string(TOUPPER ${name} upper_name)
  set_property(SOURCE csrc/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS BUILT_${upper_name})
  add_library(${name} OBJECT csrc/isa/${source})
  target_compile_definitions(${name} PRIVATE FOREDRAFT_ISA=${name})
  # GCC's own AVX-512 headers trip its warnings about uninitialised values.
  target_compile_options(${name} PRIVATE ${common_options} ${ARGN}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_options -mavx2 -mfma -mf16c -mprfchw)
  set(avx512_options ${avx2_options} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_vnni_options ${avx512_options} -mavx512vnni -DFOREDRAFT_VNNI)
  add_instruction_set(avx2 avx2.cpp ${avx2_options})
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni knows_avx_vnni)  # It came with GCC 11 and Clang 12.
  if(knows_avx_vnni)
    add_instruction_set(avx_vnni avx2.cpp ${avx2_options} -mavxvnni -DFOREDRAFT_VNNI)
  endif()
  add_instruction_set(avx512_bw avx512.cpp ${avx512_options})
  add_instruction_set(avx512 avx512.cpp ${avx512_vnni_options})
  add_instruction_set(avx512_bf16 avx512.cpp ${avx512_vnni_options} -mavx512bf16)
else()
  add_instruction_set(neon neon.cpp -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION foredraft)
