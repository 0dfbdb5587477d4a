"""The tuned constants of the search. They are the same for every model."""

# Shares of the queries. The others measure the block that has waited longest.
STEP_SHARE = 0.15  # Steps along the estimated gradient.
PULL_SHARE = 0.3  # Moves of a block back toward the input.
EXPLOIT_SHARE = 0.2  # Pushes of the block that the estimate favours.

BLOCKS_PER_QUERY = 0.6  # After n queries, blocks are so small that n times this many cover the input.
LEAST_MOVE = 0.05  # Pushes and steps are of random size, from their largest down to this share of it.
LEARNING_RATE = 0.85  # The share of each surprise that goes into the estimate of the gradient.
PENALTY_TRAVEL = 15.0  # c rises while the model is not fooled, and else falls. Over all queries, log c moves this far.
DETOUR = 1.2  # The search stays within this many times the best distance.
MEMORY = 40.0  # It aims to beat that distance by as much as it has gained in this many queries.
PATIENCE = 400.0  # Queries without a closer success, for each changed feature, before a restart.
GROWTH_QUERIES = 150.0  # Until the first success, the radius grows over this many queries to that of the whole box.

# With a budget, the search gives up when even a distance that fell as this power of the queries would not get inside.
FASTEST_FALL = 0.75
LEAST_QUERIES = 500

# The walk, for a model that gives only labels.
CLEARANCE = 2.0**-12  # Of the change. A label does not show how near the boundary is, so this outlasts rounding.
WALK_SHARE = 0.8  # Of the queries, at most.
WALK_NOISE = 0.4  # At its start, relative to the change so far.
WALK_RATE = 0.14  # The most that one label turns the change, in radians.
CELLS_PER_QUERY = 0.1  # After n queries, its noise has n times this many cells.
