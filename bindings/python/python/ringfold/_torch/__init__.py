"""The backend of `torch.distributed`. Its calls are in Rust, in `src/torch/`.

| Module | Its job |
|---|---|
| `register` | Tells PyTorch of the backend. It is the only one that `import torch` loads |
| `backend` | The `c10d` backend: what PyTorch asks of it besides collectives |
| `group` | Process groups: what PyTorch's own need mended, and a whole one for releases before 2.14 |
| `rendezvous` | Makes communicators: subgroups, or through PyTorch's store |
| `work` | What calls on the CPU return |
| `gpu`, `channel`, `staging` | Calls on CUDA tensors, their streams, and contiguous copies |
| `transfers`, `peer_order` | When a send or a receive is enqueued, which matters if the GPU has one queue |
| `reductions` | Operators, and sparse sums |
"""
