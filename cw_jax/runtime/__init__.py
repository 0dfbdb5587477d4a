"""The host side of an attack: checks, progress and checkpoints."""
