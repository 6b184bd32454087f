"""Each contender, ready to train: ours, and PyTorch's own strategies as their users would set them up."""
