"""Triton kernels, each beside the function that launches it.

The rest of the torch back end is their reference. Every kernel keeps these rules:

1. A row's bits depend on that row's inputs alone. The order of each sum is fixed by the model's
   shapes and by positions, and never by the number of rows or by a row's place among them.
2. A launch reads no tensor's value on the host, and its grid depends only on shapes, so a CUDA
   graph can replay it.
3. Offsets into a cache or a weight are 64-bit, since either can pass 2^31 elements.
4. A launch states `enable_fp_fusion`, whose default depends on Triton's version. It is on only for
   the matmuls, where all that can be fused is exact.

Importing any module here needs Triton.
"""
