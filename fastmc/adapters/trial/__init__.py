"""The trial, which compares and times each swap on the inputs that it gets in the user's example."""
