"""The three attacks of Carlini and Wagner (2017)."""
