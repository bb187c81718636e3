"""Runs lm-evaluation-harness on our models. Call `library.require_harness` before importing its users."""
