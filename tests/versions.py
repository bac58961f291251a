"""What depends on the version of a dependency."""

import sklearn

# Earlier ones find no column names in an Arrow table, or in a frame of polars 2.
READS_ANY_FRAME = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 9)
