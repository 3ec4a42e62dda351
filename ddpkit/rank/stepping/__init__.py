"""Stopping a rank: pauses, steps, faults and the sleep that a world can skip."""
