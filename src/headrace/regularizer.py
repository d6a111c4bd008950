"""Weight penalties, which are added to a gradient after it has been clipped."""

from headrace.core.regularizer import *  # noqa: F403
