// Builds the kernels over one instruction set's primitives, as the table FOREDRAFT_ISA.
#pragma once

#include "attention.h"
#include "pack.h"
#include "product.h"
#include "rows.h"
#include "scan.h"

#define FOREDRAFT_QUOTE(name) #name
#define FOREDRAFT_NAME_OF(name) FOREDRAFT_QUOTE(name)

namespace foredraft::isa {

extern const Kernels FOREDRAFT_ISA = {
    .name = FOREDRAFT_NAME_OF(FOREDRAFT_ISA),
    .pack_row = pack_row,
    .unpack_row = unpack_row,
    .input_block_bytes = input_block_bytes,
    .prepare_inputs = prepare_inputs,
    .multiply = multiply,
    .norm = norm,
    .rotate = rotate,
    .activate = activate,
    .store_entry = store_entry,
    .attend = attend,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .next_above = next_above,
    .noise_ceiling = noise_ceiling,
};

}  // namespace foredraft::isa
