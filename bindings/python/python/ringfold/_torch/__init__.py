"""The backend of `torch.distributed`. Its calls are in Rust, in `src/torch/`.

| Module | Its job |
|---|---|
| `register` | Tells PyTorch of the backend. It is the only one that `import torch` loads |
| `backend` | The `c10d` backend: what PyTorch asks of it besides collectives |
| `group` | Process groups: what PyTorch's own need mended, and a whole one for releases before 2.14 |
| `rendezvous` | Makes communicators: subgroups, or through PyTorch's store |
| `work` | What calls on the CPU return |
| `gpu`, `staging` | Streams, and contiguous copies, for CUDA tensors |
| `peer_order` | Where a receive goes among the collectives, if the GPU has one queue |
| `reductions` | Operators, and sparse sums |
"""
