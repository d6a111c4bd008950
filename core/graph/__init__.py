"""The single-assignment form that differentiation and the compiler work on."""
