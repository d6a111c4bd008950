"""The few nodes that every op is composed of, each with its type rule, kernel and gradient."""
