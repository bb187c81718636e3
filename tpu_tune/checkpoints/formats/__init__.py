"""Other libraries' files, which sources read and exporters write."""
