"""ONNX export. It translates the compiler's few primitives, so every op made of them can go."""
