"""NVIDIA's own compiler, which needs no GPU."""

from gpu.tools import needed

# What CuPy gives it for a RawKernel, on an H100.
_OPTIONS = [b"--std=c++17", b"-ftz=true", b"--device-as-default-execution-space", b"-arch=sm_90"]


def cubin(source):
    nvrtc = needed("cuda.bindings.nvrtc")
    [program] = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        [failed] = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        assert not failed, log.decode()
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def _read(program, size, fill):
    content = bytearray(*_checked(size(program)))
    _checked(fill(program, content))
    return bytes(content)


def _checked(reply):
    status, *results = reply
    assert not status, status
    return results
