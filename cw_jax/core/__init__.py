"""The pure core: one input's problem, the engine that steps it, and the verdict."""
