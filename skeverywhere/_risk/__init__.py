"""A stated risk on new rows, from a fit under the error bound and a shift."""
