"""Each claim about speed or memory, side by side with what one would write by hand. Run `make bench`."""
