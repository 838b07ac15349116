"""A branch for each row, as in a mixture of experts."""
