"""Files to a Corpus, and a Corpus to the Targets that a probe predicts."""
