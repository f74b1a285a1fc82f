"""Fuzz targets for the parsers that are ours. `make fuzz` runs them under atheris.

A target takes bytes and raises if an invariant breaks. Its seeds start the search.
"""
