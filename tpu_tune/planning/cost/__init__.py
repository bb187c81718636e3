"""The cost model: a step's time and memory, by arithmetic on sizes."""
