"""From a Corpus to the rows that a probe predicts."""
