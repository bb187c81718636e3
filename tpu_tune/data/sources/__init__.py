"""From a name in `--data` to its files: paths, folders, globs, buckets, catalogs and Python objects."""
