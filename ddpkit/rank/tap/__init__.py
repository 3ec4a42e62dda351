"""The tap of a world: it can hold, skip and cancel the calls that it sees."""
