"""Small models, and plain references that share no code with the package."""
