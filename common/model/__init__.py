"""CogVideoX itself: its configs, a step's inputs, loading, adapters and the stock pipeline."""
