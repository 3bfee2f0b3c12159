"""What every question's report is made of. Only `drawing`, `map_drawing` and `style` load matplotlib."""
