"""The built-in models: plain PyTorch, with no knowledge of parallelism.

Each builds on the meta device, and a module's `reset_parameters` fills that module's own tensors and no others.
"""
