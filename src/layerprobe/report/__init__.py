"""Pages, figures, tables and sentences, made from results alone: a module for each question, over `kit`."""
