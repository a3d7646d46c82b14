"""The gated delta net in plain PyTorch."""
