"""The public IR: programs, blocks, operators and variables, as plain Python objects."""
