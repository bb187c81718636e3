"""`data clean`: filtering, deduplication, decontamination and the redaction of secrets."""
