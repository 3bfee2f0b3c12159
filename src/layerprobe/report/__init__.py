"""Pages, figures and tables, rendered from results alone."""
