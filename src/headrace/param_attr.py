"""The options of a parameter."""

from headrace.core.param_attr import ParamAttr

__all__ = ["ParamAttr"]
