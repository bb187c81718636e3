"""File formats: streams the rows of JSON, CSV, Parquet, Excel and text files."""
