"""Questions about fits: the bound, and which model to choose."""
