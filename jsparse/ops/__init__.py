"""Dense operations with their own differentiation rules."""
