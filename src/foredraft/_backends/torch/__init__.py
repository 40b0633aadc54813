"""The PyTorch back end: CUDA, MPS and the CPU, on one device or sharded over several."""
