"""IPython inside a rank: magics, rich output, completion and help. A script never loads it."""
