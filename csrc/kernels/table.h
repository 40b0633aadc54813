// Each file in isa/ includes this last. It compiles the kernels with that file's primitives, and
// exports them as a table whose name CMake gives in FOREDRAFT_ISA.
#pragma once

#include "attention.h"
#include "elementwise.h"
#include "matmul.h"
#include "pack.h"
#include "recurrent.h"
#include "softmax.h"

#define FOREDRAFT_QUOTE(name) #name
#define FOREDRAFT_NAME_OF(name) FOREDRAFT_QUOTE(name)

namespace foredraft::isa {

extern const Kernels FOREDRAFT_ISA = {
    .name = FOREDRAFT_NAME_OF(FOREDRAFT_ISA),
    .pack_floats = pack_floats,
    .unpack_row = unpack_row,
    .input_block_bytes = input_block_bytes,
    .prepare_inputs = prepare_inputs,
    .matmul = matmul,
    .norm = norm,
    .rotary = rotary,
    .activate = activate,
    .soft_cap = soft_cap,
    .convolve = convolve,
    .delta_outputs = delta_outputs,
    .delta_update = delta_update,
    .store_kv = store_kv,
    .attention = attention,
    .reduce_max = reduce_max,
    .exp_and_sum = exp_and_sum,
    .apply_mask = apply_mask,
    .find_above = find_above,
    .noisy_score_bounds = noisy_score_bounds,
};

}  // namespace foredraft::isa
