"""Sparse gradients: chunks of rows and windows of columns, their layer and their selection."""
