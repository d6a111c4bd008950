"""Checkpoints: their files, and the journal of what the script had done by then."""
