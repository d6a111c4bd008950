"""From a program to a Python function: lowering, passes, and code generation."""
