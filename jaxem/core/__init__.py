"""The interfaces that models implement, and the data that they receive."""
