"""Any torch module with named sites, and the one way to run it. Only this package touches transformers."""
