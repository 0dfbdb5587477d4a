"""An evaluation as a web page, plots, CSV and JSON."""
