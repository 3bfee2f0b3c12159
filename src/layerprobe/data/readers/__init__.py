"""One module for each step from bytes or objects to texts. `data.reading` joins them."""
