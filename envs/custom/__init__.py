"""Environments that the user implements as a class."""
