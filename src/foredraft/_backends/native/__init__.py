"""The CPU back end, on the kernels in csrc/."""
