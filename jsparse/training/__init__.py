"""The state, the step, the loop and the memory plan, for any model and any optimizer."""
