"""The commands behind docs/performance.md and docs/planning.md."""
