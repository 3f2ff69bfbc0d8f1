"""An evaluation as tables, plots and an HTML page."""
