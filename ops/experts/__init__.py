"""An expert for each row, as in a mixture of experts. The public functions call an expert a branch."""
