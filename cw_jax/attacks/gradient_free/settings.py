"""The tuned constants of the search. They are the same for every model and norm."""

STEP_SHARE = 0.15  # Of the queries: steps along the estimated gradient.
PULL_SHARE = 0.15  # Of the queries: moves of a block back toward the input. As many push where the estimate promises.
BLOCKS_PER_QUERY = 0.6  # After n queries, blocks are so small that n times this many cover the input.
LEAST_MOVE = 0.1  # Pushes and steps range from this share of the change so far, up to about all of it.
FINEST = 0.005  # The least share by which a block, or the whole change, is resized.
LEARNING_RATE = 0.7  # The share of each surprise that goes into the estimate of the gradient.
PENALTY_RATE = 0.02  # How fast the weight of the margin rises while the model is not fooled, and falls while it is.
PATIENCE = 20.0  # Queries without a closer success, for each changed feature, before a restart.
GROWTH_QUERIES = 150.0  # Until the first success, the radius grows over this many queries to that of the whole box.

# With only labels:
WALK_SHARE = 0.8  # Of the queries: the most that the walk along the boundary takes.
WALK_NOISE = 0.4  # At its start, relative to the change so far.
WALK_RATE = 0.15  # The most that one label turns the change, in radians.
CELLS_PER_QUERY = 0.1  # After n queries, its noise has n times this many cells.

KINK = 3.0
BAND = 1.5
KICK = 4.0
MOST_PUSH = 1.5
PURE = 0.2
RESIZE = 0.3
WALK_FROM = 0.05
WALK_LENGTH = 50.0
WALK_END = 0.4
WALK_GAIN = 1.3
STAIR = 0.3
LEAK = 0.005
GUESS = 0.3
