"""Draws the docs' tables and charts from the CSV files in bench/results."""
