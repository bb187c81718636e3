"""What depends on the versions of other libraries."""
