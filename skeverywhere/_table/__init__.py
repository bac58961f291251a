"""The columns of a table: their kinds, values and missing values. Only this reads a frame."""
