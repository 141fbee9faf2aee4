"""What makes a step fit and run fast: recompute, packed weights, sharding, and the count of its memory."""
