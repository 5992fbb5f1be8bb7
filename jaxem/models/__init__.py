"""The built-in models. They use only what a user's own model may use."""
