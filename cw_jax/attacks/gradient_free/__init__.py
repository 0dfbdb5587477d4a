"""A search that needs no gradient."""
