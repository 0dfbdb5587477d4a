"""Studies built from many attack runs."""
