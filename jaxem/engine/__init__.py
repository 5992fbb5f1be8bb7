"""One pass over the data, one iteration, and the loops around them. It knows no model."""
