"""Stored episodes, in the published row format."""
