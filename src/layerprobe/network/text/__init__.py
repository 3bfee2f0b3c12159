"""How a model of text reads: tokens, chat templates, and matching words with tokens."""
