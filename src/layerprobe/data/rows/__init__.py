"""From a Corpus to the rows that are probed, and their labels."""
