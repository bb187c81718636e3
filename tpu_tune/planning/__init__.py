"""Plans: the cost model's best candidates, compiled for a TPU that need not be here."""
