"""Reading tables. The public names are in `headrace.data`."""
