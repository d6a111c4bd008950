"""The training side: `Trainer`, its data and metrics, and the client of the parameter servers."""
