"""Lane kernels: the dialect that they are written in, and the cache of their compiled forms."""
