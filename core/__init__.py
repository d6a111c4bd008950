"""Programs: how they are built, compiled, run and split between trainers and servers."""
