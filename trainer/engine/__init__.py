"""What makes a step fit and run fast: recomputation, offloading, quantisation and sharding."""
