"""Where weights come from, and the formats that they go to."""
