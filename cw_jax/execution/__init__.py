"""The host side of an attack: compiling, placement, chunks, checks and checkpoints."""
