"""The model runner: a step's tensors, the caches on the device, CUDA graphs and the sampler."""
