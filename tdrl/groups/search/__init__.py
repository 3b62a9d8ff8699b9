"""A search for better settings: a group whose runs are chosen as the results come in."""
