"""Pure functions from a Trace to a Report."""
