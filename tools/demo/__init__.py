"""`make demo`: train a tiny model on moving squares, and check its samples in pixels."""
