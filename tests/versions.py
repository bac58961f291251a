"""What depends on the version of a dependency."""

import sklearn

# An earlier ColumnTransformer may take no Arrow table, and no frame of polars 2.
READS_ANY_FRAME = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 9)
