"""Speed. A back end sees pointers and layouts, never a Tensor, and finds kernels by op name."""
