"""Settings, and their parsing from flags, YAML and keywords."""
