"""The grouped layer: route, sort, two GEMMs over each expert's rows, and combine."""
