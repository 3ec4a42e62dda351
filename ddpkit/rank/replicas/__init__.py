"""A rank's replicas of DDP models: how far each has come, and copying one rank's to another."""
