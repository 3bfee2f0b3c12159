"""Everything that knows about transformers: loading, layer sites and alignment."""
