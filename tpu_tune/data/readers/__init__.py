"""Files, folders, buckets and catalogs, as streams of rows."""
