"""Writes models and adapters in other libraries' formats."""
