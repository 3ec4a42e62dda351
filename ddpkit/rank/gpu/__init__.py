"""What a rank of a world on NCCL needs besides the tap."""
