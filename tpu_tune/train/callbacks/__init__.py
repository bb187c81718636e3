"""All that a run does besides its steps. `train/plan.py` lists them in the order in which they are called."""
