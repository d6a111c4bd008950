"""Automatic names, such as fc_0.w_0."""

from headrace.core.ir.unique_name import *  # noqa: F403
