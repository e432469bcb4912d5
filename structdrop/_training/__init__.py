"""Tools for a whole model that has layers: schedules, reports and conversions."""
