"""Getting trained models out: files of weights, and folders that hold a whole model."""
