"""The host side of an attack: checks, chunks, threads and progress."""
