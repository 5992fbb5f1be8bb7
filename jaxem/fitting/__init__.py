"""The everyday call, and what it returns. It knows models only by their interface."""
