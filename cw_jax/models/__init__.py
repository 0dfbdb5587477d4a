"""Taking a user's model."""
