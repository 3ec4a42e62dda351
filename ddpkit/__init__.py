"""Debug PyTorch distributed hangs from Jupyter."""
