"""The train step, the loop, and what surrounds them."""
