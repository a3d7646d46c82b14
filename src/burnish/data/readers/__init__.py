"""Readers that turn data sources into rows: dicts of columns, each with its location."""
