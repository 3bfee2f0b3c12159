"""Networks whose weights are not in memory: each is read, or drawn, when it is used."""
