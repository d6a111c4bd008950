"""What `fit` calls between epochs."""

from headrace.trainer.callbacks import *  # noqa: F403
