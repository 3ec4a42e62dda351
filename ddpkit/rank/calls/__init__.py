"""Describing and numbering the calls that pass the dispatcher, for the tap and the recorder."""
